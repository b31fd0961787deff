//! A GPU is compared with the CPU on its first use, and on each new kind of model.

use super::*;
use crate::{
    DeviceChoice,
    gpu::{Kernels, Knob, Tuning, Verdict},
    sweep::{self, Cases, Setting, Sweep, first_use_with},
    testing::assert_refused,
    verify::{self, Probe, Subject},
};
use std::{
    cell::Cell,
    panic::{catch_unwind, resume_unwind},
};

type Fault = (&'static str, &'static str);

const STORE_1_PERCENT: Fault = ("y[at] = result;", "y[at] = result * 1.01;");
const DOT4_1_PERCENT: Fault = ("amax / LARGEST", "amax * 1.01 / LARGEST");

fn open(variants: &Variants, planted: Option<Fault>) -> anyhow::Result<Device> {
    Ok(Setup { planted, variants: variants.clone(), ..Setup::baseline() }.device())
}

fn device(choice: DeviceChoice, kernels: Kernels, variants: &[Variant]) -> crate::Device {
    let variants = variants.iter().copied().collect();
    crate::Device::Gpu { device: open(&variants, None).unwrap(), variants, choice, kernels }
}

/// The adapter with nothing known about it.
fn unseen() -> Adapter {
    Adapter { unsaved: Arc::default(), ..ADAPTER.clone() }
}

fn inference(dtype: DType) -> [Probe; 1] {
    [Probe { subject: Subject::Matrices(dtype), math: Math::Fast, training: false, cache: None }]
}

#[test]
fn a_variant_that_is_one_percent_off_or_crashes_is_never_used_again() {
    let folder = tempfile::tempdir().unwrap();
    let tuning = || Tuning::open_in(&ADAPTER, Some(folder.path()));
    let faulty = |variants: &Variants| match variants.last() {
        Some(Variant::Subgroup) => open(variants, Some(("subgroupAdd", "noSuchFunction"))),
        Some(Variant::Dot4) => open(variants, Some(DOT4_1_PERCENT)),
        _ => open(variants, None),
    };
    first_use_with(&mut tuning(), &faulty).unwrap();
    first_use_with(&mut tuning(), &|_| panic!("the verdicts were not kept")).unwrap();

    let later = tuning();
    let verdicts = later.verdicts();
    assert_eq!(verdicts[..2], [(Variant::Subgroup, Verdict::Crashed), (Variant::Dot4, Verdict::Wrong)]);
    assert!(verdicts[2..].iter().all(|(_, verdict)| verdict.is_right()), "{verdicts:?}");
    assert!(later.choose(&Kernels::Auto).unwrap().is_disjoint(&[Variant::Subgroup, Variant::Dot4].into()));
    assert_refused(later.choose(&"dot4".parse().unwrap()), &["`dot4` kernels failed their check"]);
}

#[test]
#[ignore = "needs matrix units"]
fn nvidia_with_matrix_units_skips_the_trial_but_not_a_models_check() {
    let mut adapter = unseen();
    adapter.info.vendor = crate::gpu::adapter::NVIDIA;
    let mut tuning = Tuning::open_in(&adapter, None);
    first_use_with(&mut tuning, &|_| panic!("the trial ran")).unwrap();
    assert_eq!(Kernels::Only(tuning.choose(&Kernels::Auto).unwrap()).to_string(), "subgroup,dot4,coop,coop-attention");

    let (auto, faulty) = (device(DeviceChoice::Auto, Kernels::Auto, &[Variant::Dot4]), Some(DOT4_1_PERCENT));
    let checked = auto.checked_with(&inference(DType::Q8), &mut tuning, &|variants| open(variants, faulty)).unwrap();
    assert_eq!(checked.variants(), Some(&Variants::new()));
}

#[test]
fn a_baseline_that_is_one_percent_off_is_an_error_or_gives_way_to_the_cpu() {
    let (mut tuning, faulty) = (Tuning::open_in(&unseen(), None), |variants: &Variants| open(variants, Some(STORE_1_PERCENT)));
    let words = ["failed its check against the CPU", "embed differs by 1.0e-2", "q8 weights", "`Options::device = cpu`"];
    assert_refused(first_use_with(&mut tuning, &faulty), &words);

    let probes = inference(DType::Q8);
    assert_refused(device(DeviceChoice::Gpu, Kernels::Auto, &[]).checked_with(&probes, &mut tuning, &faulty), &words);
    let auto = device(DeviceChoice::Auto, Kernels::Auto, &[]);
    let checked = auto.checked_with(&probes, &mut tuning, &faulty).unwrap();
    assert!(matches!(checked, crate::Device::Cpu { fallback: Some(reason) } if reason.contains(words[0])));
    let mended = auto.checked_with(&probes, &mut tuning, &|variants| open(variants, None)).unwrap();
    assert!(mended.variants().is_some(), "a failure of the baseline is not remembered");
}

#[test]
fn a_variant_is_dropped_only_for_the_weights_that_it_gets_wrong() {
    let (adapter, opened) = (unseen(), Cell::new(0));
    let faulty = |variants: &Variants| {
        opened.set(opened.get() + 1);
        open(variants, Some(DOT4_1_PERCENT))
    };
    // With no cache folder, the adapter remembers.
    let tuning = || Tuning::open_in(&adapter.clone(), None);
    let auto = device(DeviceChoice::Auto, Kernels::Auto, &[Variant::Dot4]);
    for remembered in [false, true] {
        opened.set(0);
        for (dtype, expected) in [(DType::Q4K, 0), (DType::Bf16, 1)] {
            let checked = auto.checked_with(&inference(dtype), &mut tuning(), &faulty).unwrap();
            assert_eq!(checked.variants().unwrap().len(), expected, "{dtype}");
        }
        assert_eq!(opened.get() == 0, remembered);
    }
    let named = device(DeviceChoice::Auto, "dot4".parse().unwrap(), &[Variant::Dot4]);
    assert_refused(
        named.checked_with(&inference(DType::Q4K), &mut tuning(), &faulty),
        &["`dot4` kernels failed", "q4_k weights"],
    );
}

#[test]
fn a_model_is_checked_on_its_own_weight_types_and_heads() {
    let model = transformer(DType::Q4, HEADS, None);
    let names = |graph: &Graph, math| Vec::from_iter(Probe::all_for(graph, math, None).iter().map(Probe::to_string));
    assert_eq!(names(&model, Math::Fast), ["inference on q4_0 weights", "inference on heads of 6 in groups of 3"]);
    assert_eq!(
        names(&training::backward(&model), Math::Exact),
        ["training on f32 weights in exact math", "training on heads of 6 in groups of 3 in exact math"]
    );
}

#[test]
fn a_gradient_that_is_one_percent_off_fails_only_the_check_for_training() {
    let faulty = |variants: &Variants| {
        open(
            variants,
            Some((
                "result *= activation_slope(other[at], ACTIVATION);",
                "result *= 1.01 * activation_slope(other[at], ACTIVATION);",
            )),
        )
    };
    let (mut tuning, gpu) = (Tuning::open_in(&unseen(), None), device(DeviceChoice::Gpu, Kernels::Auto, &[]));
    let probe = |training| [Probe { subject: Subject::Attention { size: 8, group: 2 }, math: Math::Fast, training, cache: None }];
    gpu.checked_with(&probe(false), &mut tuning, &faulty).unwrap();
    assert_refused(gpu.checked_with(&probe(true), &mut tuning, &faulty), &["gelu_grad", "training on heads of 8"]);
}

#[test]
fn attention_is_allowed_the_rounding_that_large_scores_magnify_and_no_more() {
    let verify = |key_bias: f32, planted| {
        let mut b = Builder::default();
        let keys = b.g.weight("keys", Tensor::random(VOCAB, 8, key_bias - 1.0..key_bias + 1.0, 9));
        let (q, k, v) = (b.embed(VOCAB, 8, 3.0), b.g.embed(keys, Lookup::Token), b.embed(VOCAB, 8, 1.0));
        let mixed = b.g.attention(q, k, v, Heads { query: 1, kv: 1, size: 8 });
        b.g.select_rows(mixed);
        let settings = verify::settings(Math::Fast, 40);
        let mut gpu = Setup { planted, ..Setup::new(Math::Fast, &[]) }.load(&b.g, &settings);
        verify::verify(&mut gpu, &b.g, &settings, &Vec::from_iter(0..40)).unwrap()
    };
    let large = verify(100.0, None);
    assert!(large.max_error > large.tolerance && large.first_difference.is_none(), "{large:?}");
    assert!(verify(1000.0, None).first_difference.is_some(), "no size of the scores excuses more than 5%");
    let cache_1_percent = ("return vec4f(integers) *", "return 1.01 * vec4f(integers) *");
    assert_eq!(verify(0.0, Some(cache_1_percent)).first_difference.unwrap().op, "attention");
}

#[test]
fn a_sweep_refuses_kernels_that_are_one_percent_off() {
    let mut b = Builder::default();
    let x = b.embed(VOCAB, 32, 1.0);
    let x = b.g.select_rows(x);
    b.linear(x, VOCAB, DType::Q8, false);
    let (mut inference, mut training) = (Cases::default(), Cases::default());
    inference.add_inference("head", &b.g, 1).unwrap();
    training.add_training("head", &b.g, 4).unwrap();
    for (cases, knob) in [(inference, "matvec_threads"), (training, "split_terms")] {
        let faulty = |variants: &Variants| open(variants, Some(STORE_1_PERCENT));
        let mut sweep = Sweep::new(sweep::Setup { variants: Variants::new(), tiling: Tiling::default() }, &cases, &faulty);
        assert_refused(sweep.vary(&Setting::Knob(Knob::named(knob))), &["embed differs by 1.0e-2"]);
    }
}

#[test]
fn work_that_has_ended_the_process_twice_is_not_tried_again() {
    let folder = tempfile::tempdir().unwrap();
    let tuning = || Tuning::open_in(&ADAPTER, Some(folder.path()));
    let die = || catch_unwind(|| tuning().guard::<()>("a check", || resume_unwind(Box::new(()))));
    assert!(die().is_err() && tuning().guard("a check", || ()).is_ok(), "one death is forgiven");
    assert!(die().is_err() && die().is_err());
    assert_eq!(tuning().guard("a check", || ()).unwrap_err().verdict, Verdict::Crashed);
}
