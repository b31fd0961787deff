//! Mixtures of experts.

use super::{
    kernels::steps,
    training::{assert_gradients_agree, backward, batch, learner, pass, setups, states, train_settings},
    *,
};
use crate::{
    gpu::{buffer::Buffer, program::Shape},
    graph::{Pass, Recompute, State},
    verify,
};

/// One layer whose sizes are no multiples of a quad. With `extras`, it has biases and a scale for each expert.
pub fn mixture(dtype: DType, [width, ffn, experts, used]: [usize; 4], extras: bool) -> Graph {
    let mut b = Builder::default();
    let x = b.embed(VOCAB, width, 1.0);
    b.g.set_layer(Some(0));
    let h = b.norm(x, false);
    let scores = b.linear(h, experts, DType::F32, extras);
    let scale = extras.then(|| b.weight(1, experts, 2.0, DType::F32));
    let routing = b.g.route(scores, used, scale);
    let linear = |b: &mut Builder, x: Value, out: usize| {
        let cols = b.g[x].width;
        let weight = b.weight(experts * out, cols, (3.0 / cols as f32).sqrt(), dtype);
        let bias = extras.then(|| b.weight(1, experts * out, 0.5, DType::F32));
        b.g.expert_linear(x, routing, weight, bias)
    };
    let [gate, up] = [(); 2].map(|()| linear(&mut b, h, ffn));
    let hidden = b.g.gated_silu(gate, up);
    let results = linear(&mut b, hidden, width);
    let update = b.g.combine(results, routing);
    let x = b.g.add(x, update);
    b.g.set_layer(None);
    let x = b.g.select_rows(x);
    b.linear(x, VOCAB, DType::F32, false);
    b.g
}

pub const SIZES: [usize; 4] = [45, 37, 7, 3];
/// Its stacked matrices are far larger than its activations, and most experts get no pair.
const MANY: [usize; 4] = [45, 37, 70, 2];

fn launches(setup: &Setup, graph: &Graph, rows: usize) -> Vec<String> {
    let program = Program::new(graph, &Settings::new(setup.math, rows, 1, rows), setup.target(), true).unwrap();
    program.launches(Shape::of(&steps(&[rows])[0])).into_iter().map(|(_, launch)| launch.name).collect()
}

#[test]
fn experts_agree_pair_by_pair_and_in_groups() {
    for setup in Setup::all() {
        assert_agrees(&setup, &mixture(DType::Q4, SIZES, true), &steps(&[1, 3, 67]));
    }
    assert_agrees(
        &Setup { fuse: false, checked: true, ..Setup::baseline() },
        &mixture(DType::Bf16, SIZES, false),
        &steps(&[2, 200]),
    );
}

/// Qwen3-30B-A3B's sizes in Q4_K. No adapter is involved in choosing the kernels.
#[test]
fn a_published_layer_fits_the_baseline_s_bindings_in_the_size_of_its_file() {
    let (graph, target) =
        (mixture(DType::Q4K, [2048, 768, 128, 8], false), translation::target(&[], None, Math::Fast, Tiling::default()));
    let program = Program::new(&graph, &Settings::new(Math::Fast, 512, 1, 512), target.clone(), true).unwrap();
    let (plan, stored) =
        (program.buffer_plan(true), graph.weights().iter().map(|weight| weight.tensor.size() as u64).sum::<u64>());
    let weights =
        plan.buffers.iter().filter_map(|buffer| if let Buffer::Weights(own) = buffer { Some(own.bytes(&graph)) } else { None });
    assert!(weights.chain(plan.blocks.iter().copied()).all(|bytes| bytes <= target.binding_limit));
    assert!(plan.footprint(&graph).weights < stored + stored / 25);
}

#[test]
fn stacked_matrices_split_by_expert() {
    let (graph, setup) = (mixture(DType::F32, MANY, true), Setup { binding_limit: Some(300_000), ..Setup::exact() });
    assert_eq!(launches(&setup, &graph, 1).iter().filter(|name| name.starts_with("matvec experts")).count(), 6 + 3);
    assert_agrees(&setup, &graph, &steps(&[2, 80]));
    assert_gradients_agree(&setup, &backward(&graph), &batch(&[20], 0.05));
}

#[test]
fn ties_and_nan_route_as_on_the_cpu() {
    let (mut graph, mut random) = (Graph::default(), fastrand::Rng::with_seed(3));
    let values = [-f32::NAN, f32::NEG_INFINITY, -1.0, -0.0, 0.0, 1.0, 1.0 + f32::EPSILON];
    // The first rows have fewer of the values, so that the low ones are chosen too.
    let scores =
        Vec::from_iter((0..VOCAB * 301).map(|at| values[(usize::from(at % 602 > 0) + random.usize(..=at / 301 % 6)) % 7]));
    let table = graph.weight("scores", Tensor::from_f32(301, &scores).unwrap());
    let scores = graph.embed(table, Lookup::Token);
    graph.route(scores, 9, None);
    let (settings, step) = (Settings::new(Math::Exact, 60, 1, 64), &steps(&[60])[0]);
    let mut gpu = Setup::baseline().load(&graph, &Settings { keep_values: true, ..settings });
    run(&mut gpu, step);
    // An embedding need not keep the sign of a zero, so the CPU takes the GPU's scores.
    let mut follow = |value: Value, expected: &mut [f32]| {
        let found = gpu.read(value)?.unwrap();
        assert!(value == scores || found == expected);
        expected.copy_from_slice(&found);
        Ok(())
    };
    crate::cpu::Cpu::new(&graph, &settings).unwrap().run_with(step, &mut follow).unwrap();
}

#[test]
fn expert_gradients_agree_and_repeat_to_the_bit() {
    let (graph, batch) = (backward(&mixture(DType::F32, SIZES, true)), batch(&[150, 13], 0.01));
    for setup in setups() {
        assert_gradients_agree(&setup, &graph, &batch);
    }
    let device_run = |()| {
        let mut gpu = learner(&Setup::baseline(), &graph, &train_settings(Math::Exact, 163));
        pass(&mut gpu, &batch, Pass::Accumulate);
        states(&mut gpu, &graph, State::Gradient)
    };
    let [first, second] = [(); 2].map(device_run);
    assert_eq!(first, second);
}

#[test]
fn gradients_flow_through_frozen_packed_experts() {
    let graph = mixture(DType::Q4, SIZES, false).differentiate(&[Weight(0)].into(), Recompute::Layers).unwrap();
    assert_gradients_agree(&setups().pop().unwrap(), &graph, &batch(&[20], 0.05));
}

/// One expert in 300 is a smaller error than rounding makes elsewhere.
#[test]
fn verify_allows_no_other_expert_than_the_cpu_s() {
    let (graph, settings) = (mixture(DType::F32, [8, 4, 300, 2], false), verify::settings(Math::Fast, 40));
    let difference = |planted| {
        let mut gpu = Setup { planted, ..Setup::new(Math::Fast, &[]) }.load(&graph, &settings);
        verify::verify(&mut gpu, &graph, &settings, &Vec::from_iter(0..40)).unwrap().first_difference.map(|found| found.op)
    };
    assert_eq!(difference(None), None);
    assert_eq!(difference(Some(("vec2(f32(expert),", "vec2(f32(expert - u32(expert > 250u)),"))), Some("top_k"));
}

#[test]
#[ignore = "needs matrix units"]
fn experts_run_on_matrix_units() {
    let (graph, setup) = (mixture(DType::Q4, SIZES, true), Setup::coop());
    assert!(launches(&setup, &graph, 67).contains(&"coop experts q4_0 74×45".into()));
    assert_agrees(&setup, &graph, &steps(&[67]));
    assert_gradients_agree(&setup, &backward(&mixture(DType::F32, [14, 9, 5, 2], true)), &batch(&[50], 0.05));
}
