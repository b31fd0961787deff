//! The backward kernels and the update.

use super::*;
use crate::{
    cpu::CpuLearner,
    gpu::GpuLearner,
    graph::{Batch, Learner, Pass, Recompute, State, TooLarge, TrainSettings, UpdateSettings},
    verify::largest_error,
};
use std::collections::BTreeSet;

pub const ADAMW: UpdateSettings = UpdateSettings { step: 1, lr: 1e-2, beta1: 0.8, beta2: 0.9, weight_decay: 0.5, clip: 0.3 };

pub fn train_settings(math: Math, rows: usize) -> TrainSettings {
    TrainSettings { math, rows, longest: rows.min(400), memory: None, keep_values: false, profile: false }
}

/// The baseline, and the matrix units if there are any.
pub fn setups() -> Vec<Setup> {
    Setup::all().into_iter().filter(|setup| setup.variants.is_empty() || setup.variants.contains(&Variant::Coop)).collect()
}

fn all_weights(graph: &Graph) -> BTreeSet<Weight> {
    graph.nodes().iter().flat_map(|node| node.op.weights()).collect()
}

pub fn backward(graph: &Graph) -> Graph {
    graph.differentiate(&all_weights(graph), Recompute::Cheap).unwrap()
}

/// Few distinct tokens, so that they repeat, and some masked rows.
pub fn batch(lengths: &[usize], weight: f32) -> Batch {
    let (rows, mut random) = (lengths.iter().sum(), fastrand::Rng::with_seed(9));
    Batch {
        tokens: (0..rows).map(|_| 9 * random.u32(..23)).collect(),
        targets: (0..rows).map(|_| random.u32(..VOCAB as u32)).collect(),
        weights: (0..rows).map(|row| if row % 7 == 3 { 0.0 } else { weight }).collect(),
        lengths: lengths.to_vec(),
    }
}

pub fn learner(setup: &Setup, graph: &Graph, train_settings: &TrainSettings) -> GpuLearner {
    GpuLearner::load(&setup.device(), setup.target(), graph, train_settings, setup.fuse).unwrap()
}

pub fn pass(learner: &mut dyn Learner, batch: &Batch, pass: Pass) -> crate::graph::Outcome {
    learner.submit(batch, pass).unwrap();
    learner.collect().unwrap()
}

pub fn states(learner: &mut dyn Learner, graph: &Graph, state: State) -> Vec<Vec<f32>> {
    graph.trained().iter().map(|&weight| learner.read_state(weight, state).unwrap()).collect()
}

/// Compares every value, each from the same inputs, and then every gradient.
#[track_caller]
pub fn assert_gradients_agree(setup: &Setup, graph: &Graph, batch: &Batch) {
    let train_settings = train_settings(setup.math, batch.tokens.len());
    let mut gpu = learner(setup, graph, &TrainSettings { keep_values: true, ..train_settings });
    let mut cpu = CpuLearner::new(graph, &TrainSettings { math: Math::Exact, ..train_settings }).unwrap();
    let loss = pass(&mut gpu, batch, Pass::Accumulate).loss;
    let mut compare = |value: Value, expected: &mut [f32]| {
        if let Some(found) = gpu.read(value)? {
            // Some rows' gradients cancel to nothing, so errors count against the whole value.
            let error = largest_error(&found, expected, expected.len());
            assert!(error <= setup.tolerance(), "{:?} is off by {error} with {setup:?}", graph[value].op);
            expected.copy_from_slice(&found);
        }
        Ok(())
    };
    cpu.run_with(batch, Pass::Accumulate, &mut compare).unwrap();
    assert!(largest_error(&[loss], &[cpu.collect().unwrap().loss], 1) <= setup.tolerance());

    let [found, expected] = [&mut gpu as &mut dyn Learner, &mut cpu].map(|learner| states(learner, graph, State::Gradient));
    // The keys' bias has no gradient but for rounding, so a small one is held to the scale of the others.
    let floor = 1e-2 * expected.iter().flatten().fold(0.0, |peak, gradient| gradient.abs().max(peak));
    for ((mut found, mut expected), weight) in found.into_iter().zip(expected).zip(graph.trained()) {
        found.push(floor);
        expected.push(floor);
        let error = largest_error(&found, &expected, expected.len());
        assert!(error <= setup.tolerance(), "the gradient of {weight:?}, {:?}, is off by {error} with {setup:?}", graph[*weight]);
    }
}

#[test]
fn every_gradient_agrees_on_packed_sequences() {
    for setup in setups() {
        for (heads, pairing) in [(HEADS, None), (NORMED_HEADS, Some(Pairing::HalfSplit))] {
            assert_gradients_agree(&setup, &backward(&transformer(DType::F32, heads, pairing)), &batch(&[37, 1, 5, 40], 0.01));
        }
    }
}

#[test]
fn every_gradient_and_the_update_agree_with_wgpu_s_run_time_checks_on() {
    let mut model = transformer(DType::F32, NORMED_HEADS, Some(Pairing::Interleaved));
    model.use_muon();
    let (graph, setup) = (backward(&model), Setup { checked: true, ..Setup::exact() });
    assert_gradients_agree(&setup, &graph, &batch(&[37, 5], 0.01));

    let train_settings = train_settings(Math::Exact, 42);
    let [found, expected] = [
        &mut learner(&setup, &graph, &train_settings) as &mut dyn Learner,
        &mut CpuLearner::new(&graph, &train_settings).unwrap(),
    ]
    .map(|learner| [(); 2].map(|()| pass(learner, &batch(&[37, 5], 0.01), Pass::Update(ADAMW)).loss));
    assert!(found[1] < found[0] && largest_error(&found, &expected, 1) < 1e-4, "{found:?} {expected:?}");
}

#[test]
fn adapters_train_beside_joined_packed_matrices() {
    let model = lora::adapted(&transformer(DType::Q4, NORMED_HEADS, Some(Pairing::HalfSplit)), 4, |_| true);
    for recompute in [Recompute::Cheap, Recompute::Layers] {
        assert_gradients_agree(
            &Setup::exact(),
            &model.differentiate(&model.trainable(), recompute).unwrap(),
            &batch(&[20], 0.05),
        );
    }
}

/// Which matrices join, and which gradients share a kernel, depends on the weights that are trained.
#[test]
fn seeded_sets_of_trained_weights_agree() {
    let (model, mut random) = (transformer(DType::F32, HEADS, None), fastrand::Rng::with_seed(4));
    for _ in 0..2 {
        let trained = all_weights(&model).into_iter().filter(|_| random.bool()).collect();
        assert_gradients_agree(&Setup::exact(), &model.differentiate(&trained, Recompute::Cheap).unwrap(), &batch(&[20], 0.05));
    }
}

#[test]
fn tiles_of_both_sizes_split_the_sums_of_gradients() {
    for setup in setups() {
        let setup = Setup { tiling: Tiling { large_tiles: 4, split_terms: 16, ..setup.tiling }, ..setup };
        assert_gradients_agree(&setup, &backward(&feed_forward(1.0, 16, DType::F32)), &batch(&[70], 0.01));
    }
}

/// An embedding, a feed-forward block and a head.
pub fn feed_forward(spread: f32, ffn: usize, dtype: DType) -> Graph {
    let mut b = Builder::default();
    let x = b.embed(VOCAB, 200, spread);
    let up = b.linear(x, ffn, dtype, true);
    let hidden = b.g.gelu(up);
    let update = b.linear(hidden, 200, dtype, false);
    let x = b.g.add(x, update);
    let x = b.norm(x, false);
    b.linear(x, VOCAB, dtype, false);
    b.g
}

#[test]
fn split_matrices_and_sliced_logits_agree() {
    for setup in setups() {
        let setup = Setup { binding_limit: Some(128 * 208 * 4), ..setup };
        assert_gradients_agree(&setup, &backward(&feed_forward(1.0, 150, DType::F32)), &batch(&[100], 0.01));
    }
}

#[test]
fn gradients_flow_through_frozen_packed_weights() {
    for setup in setups() {
        let graph = feed_forward(1.0, 50, DType::Q4).differentiate(&[Weight(0)].into(), Recompute::Cheap).unwrap();
        assert_gradients_agree(&setup, &graph, &batch(&[20], 0.05));
    }
}

#[test]
fn updates_agree_and_recomputing_gives_the_same_bits() {
    let (model, setup) = (transformer(DType::F32, HEADS, Some(Pairing::Interleaved)), Setup::exact());
    let (device, train_settings) = (setup.device(), train_settings(Math::Exact, 70));
    let train = |learner: &mut dyn Learner, graph: &Graph| {
        let mut outcomes = Vec::new();
        for step in 1..=2 {
            for (lengths, kind) in [
                (&[9][..], Pass::Evaluate),
                (&[30, 40], Pass::Accumulate),
                (&[11], Pass::Update(UpdateSettings { step, ..ADAMW })),
            ] {
                let outcome = pass(learner, &batch(lengths, 0.01), kind);
                outcomes.extend([outcome.loss, outcome.grad_norm]);
            }
        }
        (outcomes, State::ALL.map(|state| states(learner, graph, state).concat()))
    };
    let [cheap, layers] = [Recompute::Cheap, Recompute::Layers].map(|recompute| {
        let graph = model.differentiate(&all_weights(&model), recompute).unwrap();
        train(&mut GpuLearner::load(&device, setup.target(), &graph, &train_settings, true).unwrap(), &graph)
    });
    assert!(cheap == layers);

    let graph = backward(&model);
    let expected = train(&mut CpuLearner::new(&graph, &train_settings).unwrap(), &graph);
    assert!(largest_error(&cheap.0, &expected.0, 1) < 1e-4, "{:?} {:?}", cheap.0, expected.0);
    for ((found, expected), state) in cheap.1.iter().zip(&expected.1).zip(State::ALL) {
        assert!(largest_error(found, expected, expected.len()) < 1e-3, "{state:?}");
    }
}

#[test]
fn a_gradient_that_is_not_finite_stops_all_updates_in_flight() {
    let graph = backward(&feed_forward(1.0, 50, DType::F32));
    let mut gpu = learner(&setups().pop().unwrap(), &graph, &train_settings(Math::Fast, 20));
    pass(&mut gpu, &batch(&[20], 0.05), Pass::Update(ADAMW));
    let kept = |gpu: &mut GpuLearner| [State::Weights, State::Mean, State::Variance].map(|state| states(gpu, &graph, state));
    let before = kept(&mut gpu);
    for weight in [f32::NAN, 0.05] {
        gpu.submit(&batch(&[20], weight), Pass::Update(ADAMW)).unwrap();
    }
    assert!(!gpu.collect().unwrap().grad_norm.is_finite());
    assert!(kept(&mut gpu) == before);
}

#[test]
fn gpt2_at_4_by_1024_needs_under_4_gib_and_memory_is_linear_in_the_length() {
    let model = crate::Model::open("shape:gpt2-124m", &Default::default()).unwrap().graph;
    let (graph, setup) = (backward(&model), setups().pop().unwrap());
    let needed = [256, 512, 1024].map(|longest| {
        let train_settings = TrainSettings { longest, memory: Some(0), ..train_settings(setup.math, 4 * longest) };
        let refused = GpuLearner::load(&setup.device(), setup.target(), &graph, &train_settings, true).err().unwrap();
        refused.downcast::<TooLarge>().unwrap().needed
    });
    assert!(needed[2] < 4 << 30 && needed[2] - needed[1] <= (needed[1] - needed[0]) * 21 / 10, "{needed:?}");
}
