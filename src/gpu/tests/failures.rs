//! Faults are found and named.

use super::*;
use crate::{
    gpu::{Knob, Workload},
    graph::{LogitsProcessor, Pick, Rule},
    sweep::{self, Cases, Setting, Sweep},
    testing::assert_refused,
    verify,
};

#[test]
fn verify_accepts_a_gate_of_one_entry_that_cancels_to_zero() {
    let (mut g, weights) = (Graph::default(), Tensor::random(1, 64, 0.5..1.5, 1));
    let mut table = Tensor::random(VOCAB, 64, -1.0..1.0, 2).to_f32();
    // Token 0 is made orthogonal to the gate's weights, so its gate is nothing but rounding.
    let w = weights.to_f32();
    table[0] = -table[1..64].iter().zip(&w[1..]).map(|(x, w)| x * w).sum::<f32>() / w[0];
    let (table, weights) = (g.weight("table", Tensor::from_f32(64, &table).unwrap()), g.weight("gate", weights));
    let x = g.embed(table, Lookup::Token);
    let gate = g.linear(x, weights, None);
    let x = g.gated(gate, x, Activation::Sigmoid);
    let x = g.select_rows(x);
    g.linear(x, table, None);
    let (ids, settings) = (Vec::from_iter((0..22).map(|at| at % 21)), verify::settings(Math::Exact, 22));
    let report = verify::verify(&mut Setup::baseline().load(&g, &settings), &g, &settings, &ids).unwrap();
    assert!(report.first_difference.is_none(), "{:?}", report.first_difference);
}

#[test]
fn verify_names_the_op_behind_a_planted_error() {
    let graph = transformer(DType::Q8, HEADS, Some(Pairing::HalfSplit));
    let ids: Vec<_> = (0..22).collect();
    let report = |planted| {
        let settings = verify::settings(Math::Fast, ids.len());
        let mut gpu = Setup { planted, ..Setup::new(Math::Fast, &[]) }.load(&graph, &settings);
        verify::verify(&mut gpu, &graph, &settings, &ids).unwrap()
    };
    assert!(report(None).first_difference.is_none());

    let faults = [
        (("vec4(-value.y, value.x,", "vec4(value.y, value.x,"), ("attention", Some(0), 20)),
        (("value.ywyw,", "value.ywyw * 1.01,"), ("gated_silu", Some(0), 20)),
        (("first + thread % BLOCK < end;", "first + thread % BLOCK < end + 9u;"), ("attention", Some(0), 1)),
        (("y[at] = result;", "y[at] = result / f32(table.tiles - 1u);"), ("embed", None, 20)),
        (("- log(row.total)", "- 2.0"), ("sample", None, 20)),
    ];
    for (fault, expected) in faults {
        let found = report(Some(fault)).first_difference.unwrap_or_else(|| panic!("{fault:?} went unnoticed"));
        assert_eq!((found.op, found.layer, found.rows), expected);
    }
}

#[test]
fn a_value_that_is_not_finite_on_either_side_fails_a_comparison() {
    for broken in [f32::NAN, f32::INFINITY] {
        for [found, expected] in [[broken, 2.0], [2.0, broken], [broken, broken]] {
            assert_eq!(verify::largest_error(&[1.0, found], &[1.0, expected], 2), f32::INFINITY);
        }
    }
}

#[test]
fn a_sweep_never_keeps_a_tiling_that_disagrees_with_the_cpu() {
    let mut b = Builder::default();
    let x = b.embed(VOCAB, 600, 1.0);
    let x = b.linear(x, 8, DType::Q8, false);
    b.g.select_rows(x);
    let mut cases = Cases::default();
    cases.add_inference("narrow", &b.g, 70).unwrap();

    let open = |_: &Variants| Ok(Setup { planted: Some(("sum += partials[", "sum -= partials[")), ..Setup::baseline() }.device());
    let start =
        sweep::Setup { variants: Variants::new(), tiling: Tiling { split_terms: 0, matvec_work: 0, ..Tiling::default() } };
    let knob = Knob { values: &[0, 128], workloads: &[Workload::Prefill], ..Knob::named("split_terms") };
    let mut sweep = Sweep::new(start.clone(), &cases, &open);
    let attempts = sweep.vary(&Setting::Knob(knob)).unwrap();
    assert!(attempts[1].laps.as_ref().unwrap_err().is::<verify::Difference>());
    assert_eq!((attempts[0].won, sweep.best), (true, start));
}

#[test]
fn a_lost_device_is_an_error() {
    let (setup, graph) = (Setup::new(Math::Fast, &[]), transformer(DType::F32, HEADS, None));
    let device = setup.device();
    let mut gpu = setup.load_on(&device, &graph, &Settings::new(Math::Fast, 1, 1, 16));
    let step = step_of(&[(0, 1, &[0])], VOCAB);
    gpu.submit(&step).unwrap();
    device.raw.destroy();
    let error = gpu.collect(&mut Vec::new()).unwrap_err();
    assert!(format!("{error:#}").contains("lost"), "{error:#}");
    assert!(gpu.submit(&step).unwrap_err().to_string().contains("lost"));
}

#[test]
fn a_step_that_stops_short_is_an_error() {
    let setup = Setup { planted: Some(("outcome.serial = table.serial;", "")), ..Setup::new(Math::Fast, &[]) };
    let mut gpu = setup.load(&transformer(DType::F32, HEADS, None), &Settings::new(Math::Fast, 1, 1, 16));
    gpu.submit(&step_of(&[(0, 1, &[0])], VOCAB)).unwrap();
    assert!(gpu.collect(&mut Vec::new()).unwrap_err().to_string().contains("did not run to its end"));
}

#[test]
fn an_upload_a_download_or_a_cache_s_growth_that_does_not_run_is_an_error() {
    let (setup, graph) = (Setup::new(Math::Fast, &[]), transformer(DType::F32, HEADS, None));
    let settings = Settings::new(Math::Fast, 1, 1, 2048);
    let load = |device: &Device| Gpu::new(device, &setup.variants, &graph, &settings);
    let skip_next = |device: &Device| device.faults.lock().unwrap().skip_after = Some(0);

    let device = setup.device();
    skip_next(&device);
    assert_refused(load(&device), &["a copy did not run"]);

    let copies: [fn(&mut Gpu, Value) -> anyhow::Result<()>; 2] =
        [|gpu, _| gpu.reserve(crate::graph::Pool::Pages, 128).map(drop), |gpu, logits| gpu.read(logits).map(drop)];
    for copy in copies {
        let (device, mut step) = (setup.device(), step_of(&[(0, 1, &[0])], VOCAB));
        let mut gpu = load(&device).unwrap();
        step.picks.push(Pick { row: 0, rule: Rule::GREEDY });
        run(&mut gpu, &step);
        skip_next(&device);
        assert_refused(copy(&mut gpu, graph.logits()), &["a copy did not run"]);
        assert_refused(gpu.submit(&step), &["a copy did not run"]);
    }
}

#[test]
fn timestamps_that_are_all_zero_are_an_error() {
    let (setup, graph) = (Setup::new(Math::Fast, &[]), transformer(DType::F32, HEADS, None));
    let device = setup.device();
    let mut gpu = setup.load_on(&device, &graph, &Settings { profile: true, ..Settings::new(Math::Fast, 1, 1, 16) });
    gpu.submit(&step_of(&[(0, 1, &[0])], VOCAB)).unwrap();
    // The next submission is the one that copies the timestamps out.
    device.faults.lock().unwrap().skip_after = Some(0);
    assert_refused(gpu.collect(&mut Vec::new()), &["only zeros as timestamps"]);
}

#[test]
fn nan_is_not_rounded_away() {
    let mut b = Builder::default();
    let values: Vec<_> = (0..40).map(|i| if i == 17 { f32::NAN } else { 1.0 }).collect();
    let table = b.g.weight("table", Tensor::from_f32(40, &values).unwrap());
    let x = b.g.embed(table, Lookup::Token);
    let v = b.linear(x, 8, DType::Q8, false);
    let q = b.embed(1, 8, 1.0);
    let mixed = b.g.attention(q, q, v, Heads { query: 1, kv: 1, size: 8 });
    b.g.select_rows(mixed);
    for setup in Setup::all() {
        let mut gpu = setup.load(&b.g, &Settings::new(setup.math, 67, 1, 80));
        for rows in [1, 67] {
            let mut step = step_of(&[(0, rows, &[0, 1, 2, 3, 4])], 1);
            step.picks.push(Pick { row: rows - 1, rule: Rule::GREEDY });
            assert!(run(&mut gpu, &step)[0].logprob.is_nan(), "{rows} rows with {setup:?}");
        }
    }
}

#[test]
fn steps_that_would_index_out_of_bounds_are_refused() {
    let mut gpu = Setup::new(Math::Fast, &[]).load(&transformer(DType::F32, HEADS, None), &Settings::new(Math::Fast, 4, 1, 32));
    let spoilers: [fn(&mut Step); 10] = [
        |step| step.tokens[0] = Token::Id(VOCAB as u32),
        |step| step.tokens[0] = Token::Picked,
        |step| step.pages[0] = 2,
        |step| step.spans[0].position = 15,
        |step| step.tokens.push(Token::Id(0)),
        |step| step.picks.push(Pick { row: 2, rule: Rule::GREEDY }),
        |step| step.picks.push(Pick { row: 0, rule: Rule::Score(VOCAB as u32) }),
        |step| step.top = 21,
        |step| step.processors.push((0, LogitsProcessor::default())),
        |step| {
            step.picks.push(Pick { row: 0, rule: Rule::GREEDY });
            step.processors.push((0, LogitsProcessor { mask: Some([1].into()), ..LogitsProcessor::default() }));
        },
    ];
    for spoil in spoilers {
        let mut step = step_of(&[(0, 2, &[0])], VOCAB);
        spoil(&mut step);
        assert!(gpu.submit(&step).is_err(), "{step:?}");
    }
    assert!(run(&mut gpu, &step_of(&[(0, 2, &[0])], VOCAB)).is_empty());
}

#[test]
fn verify_finds_an_update_that_is_one_percent_off() {
    let (graph, batch) = (training::backward(&training::feed_forward(1.0, 50, DType::F32)), training::batch(&[20], 0.05));
    let settings = crate::graph::TrainSettings { keep_values: true, ..training::train_settings(Math::Exact, 20) };
    let found = [None, Some(("w - s.lr *", "w - 1.01 * s.lr *"))].map(|planted| {
        let mut gpu = training::learner(&Setup { planted, ..Setup::baseline() }, &graph, &settings);
        verify::verify_backward(&mut gpu, &graph, &settings, &batch).unwrap().first_difference.map(|found| found.op)
    });
    assert_eq!(found, [None, Some("update")]);
}
