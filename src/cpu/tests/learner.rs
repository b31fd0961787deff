//! Training against PyTorch's gradients and steps, and the contract of [`Learner`].

use super::{
    backend::{VOCABULARY, model},
    *,
};
use crate::{
    cpu::CpuLearner,
    graph::{Batch, Learner, Outcome, Pass, Recompute, State, TooLarge, TrainSettings, UpdateSettings},
    model::Checkpoint,
    tensor::DType,
    testing::{assert_refused, cases, fixture, read_json},
};
use std::{collections::BTreeMap, fs};

pub const LESSON: TrainSettings =
    TrainSettings { math: Math::Exact, rows: 600, longest: 100, memory: Some(1 << 30), keep_values: false, profile: false };
const ADAMW: UpdateSettings = UpdateSettings { step: 1, lr: 1e-3, beta1: 0.9, beta2: 0.95, weight_decay: 0.1, clip: 1.0 };

pub fn trainable(graph: &Graph, recompute: Recompute) -> Graph {
    graph.differentiate(&(0..graph.weights().len()).map(Weight).collect(), recompute).unwrap()
}

/// A fifth of the rows are masked.
pub fn batch(seed: u64, vocabulary: u32, lengths: &[usize]) -> Batch {
    let (mut rng, rows) = (Rng::with_seed(seed), lengths.iter().sum());
    let [tokens, targets] = [(); 2].map(|()| (0..rows).map(|_| rng.u32(..vocabulary)).collect());
    let weights = (0..rows).map(|row| if row % 5 == 3 { 0.0 } else { (0.5 + rng.f32()) / rows as f32 }).collect();
    Batch { tokens, targets, weights, lengths: lengths.to_vec() }
}

pub fn pass(learner: &mut CpuLearner, batch: &Batch, pass: Pass) -> Outcome {
    learner.submit(batch, pass).unwrap();
    learner.collect().unwrap()
}

fn states(learner: &mut CpuLearner, graph: &Graph, state: State) -> Vec<Vec<f32>> {
    graph.trained().iter().map(|&weight| learner.read_state(weight, state).unwrap()).collect()
}

/// Within a `share` of the largest expected magnitude.
#[track_caller]
pub fn assert_near(actual: &[f32], expected: &[f32], share: f64, case: &str) {
    let error = share * f64::from(expected.iter().fold(0.0f32, |top, value| top.max(value.abs())));
    assert_close(actual, &Vec::from_iter(expected.iter().map(|&value| (value.into(), error))), case);
}

/// A fixture's graph, its `train.json` and the batches that this describes.
fn reference(case: &str) -> (Graph, serde_json::Value, Vec<Batch>) {
    let graph = crate::model::build(&Checkpoint::open(fixture(case).to_str().unwrap()).unwrap()).unwrap();
    let (train, shard) = (read_json(&fixture(case).join("train.json")), fs::read(fixture(case).join("tokens.bin")).unwrap());
    let ids = Vec::from_iter(shard[1024..].as_chunks().0.iter().map(|&id| u32::from(u16::from_le_bytes(id))));
    let [count, length, steps] = ["batch", "seq", "steps"].map(|key| train[key].as_u64().unwrap() as usize);
    let rows = count * length;
    let batches = ids.windows(rows + 1).step_by(rows).take(steps).map(|ids| Batch {
        tokens: ids[..rows].to_vec(),
        targets: ids[1..].to_vec(),
        weights: vec![1.0 / rows as f32; rows],
        lengths: vec![length; count],
    });
    (graph.differentiate(&graph.trainable(), Recompute::Cheap).unwrap(), train, batches.collect())
}

#[test]
fn gradients_match_pytorch() {
    for (case, level) in cases("train.json").iter().flat_map(|case| levels().into_iter().map(move |level| (case, level))) {
        let (graph, _, batches) = reference(case);
        let mut learner = CpuLearner::on(&graph, &LESSON, level, 2).unwrap();
        pass(&mut learner, &batches[0], Pass::Accumulate);
        let mut joined = BTreeMap::<_, Vec<f32>>::new();
        for (weight, gradient) in graph.trained().iter().zip(states(&mut learner, &graph, State::Gradient)) {
            joined.entry(&graph.weights()[weight.0].name).or_default().extend(gradient);
        }
        // The gradients are stored as the model's weights are.
        let expected = Checkpoint::open(fixture(case).join("grads.safetensors").to_str().unwrap()).unwrap().tensors;
        assert!(joined.keys().copied().eq(expected.keys()), "{case} trains {:?}", joined.keys());
        for (name, gradient) in joined {
            assert_near(&gradient, &expected[name].to_f32(), 1e-4, &format!("{case}: {name} on {}", learner.device()));
        }
    }
}

#[test]
fn steps_match_pytorch() {
    for case in &cases("train.json") {
        let (graph, train, batches) = reference(case);
        assert_eq!(batches.len(), 8);
        let [lr, beta1, beta2, weight_decay, clip] =
            ["lr", "beta1", "beta2", "weight_decay", "clip"].map(|key| train[key].as_f64().unwrap() as f32);
        let mut learner = CpuLearner::new(&graph, &LESSON).unwrap();
        for (at, batch) in batches.iter().enumerate() {
            let [loss, norm] = ["losses", "grad_norms"].map(|key| train[key][at].as_f64().unwrap());
            let evaluated = pass(&mut learner, batch, Pass::Evaluate);
            let outcome =
                pass(&mut learner, batch, Pass::Update(UpdateSettings { step: at + 1, lr, beta1, beta2, weight_decay, clip }));
            assert_close(&[outcome.loss, outcome.grad_norm], &[(loss, 5e-4), (norm, 1e-3 * norm)], &format!("{case}, step {at}"));
            assert_eq!(evaluated, Outcome { grad_norm: 0.0, ..outcome });
        }
    }
}

#[test]
fn threads_recomputing_and_buffer_reuse_change_no_bit() {
    let cases =
        [(1, Recompute::Cheap, true), (2, Recompute::Cheap, false), (1, Recompute::Layers, false), (7, Recompute::Layers, true)];
    let runs = cases.map(|(threads, recompute, keep_values)| {
        let graph = trainable(&model(DType::F32), recompute);
        let mut learner = CpuLearner::on(&graph, &TrainSettings { keep_values, ..LESSON }, Level::new(), threads).unwrap();
        let outcomes = [&[100, 1, 99, 17, 83, 64][..], &[3], &[16, 7]]
            .map(|lengths| pass(&mut learner, &batch(1, VOCABULARY, lengths), Pass::Update(ADAMW)));
        (outcomes, State::ALL.map(|state| states(&mut learner, &graph, state)))
    });
    assert!(runs.iter().all(|run| *run == runs[0]));
}

#[test]
fn packed_sequences_equal_one_by_one() {
    let (graph, packed) =
        (trainable(&model(DType::F32), Recompute::Cheap), batch(2, VOCABULARY, &[33, 1, 100, 16, 5, 97, 90, 48]));
    let [mut together, mut apart] = [(); 2].map(|()| CpuLearner::new(&graph, &LESSON).unwrap());
    let losses = packed.sequences().map(|rows| {
        let [tokens, targets] = [&packed.tokens, &packed.targets].map(|ids| ids[rows.clone()].to_vec());
        let alone = Batch { tokens, targets, lengths: vec![rows.len()], weights: packed.weights[rows].to_vec() };
        pass(&mut apart, &alone, Pass::Accumulate).loss
    });
    assert_near(&[pass(&mut together, &packed, Pass::Accumulate).loss], &[losses.sum()], 1e-6, "the loss");
    let [together, apart] = [&mut together, &mut apart].map(|learner| states(learner, &graph, State::Gradient));
    for (weight, (together, apart)) in together.iter().zip(apart).enumerate() {
        assert_near(together, &apart, 1e-4, &format!("weight {weight}"));
    }
}

#[test]
fn a_step_that_is_not_finite_changes_nothing_then_or_later() {
    let (graph, batch) = (trainable(&model(DType::F32), Recompute::Cheap), batch(3, VOCABULARY, &[9, 4]));
    let lasting = |learner: &mut _| [State::Weights, State::Mean, State::Variance].map(|state| states(learner, &graph, state));
    for (target, node) in graph.values().filter(|(_, node)| node.width > 0) {
        let mut learner = CpuLearner::on(&graph, &LESSON, Level::new(), 1).unwrap();
        pass(&mut learner, &batch, Pass::Update(ADAMW));
        let before = lasting(&mut learner);
        let mut plant = |value, y: &mut [f32]| {
            if value == target {
                y[y.len() - 1] = if target.0 % 2 == 0 { f32::NAN } else { f32::INFINITY };
            }
            Ok(())
        };
        learner.run_with(&batch, Pass::Update(ADAMW), &mut plant).unwrap();
        assert!(!learner.collect().unwrap().grad_norm.is_finite(), "after {}", node.op.name());
        assert!(pass(&mut learner, &batch, Pass::Update(ADAMW)).grad_norm.is_finite());
        assert!(lasting(&mut learner) == before, "after {}", node.op.name());
    }
}

#[test]
fn written_state_resumes_to_the_same_bits() {
    let (graph, batch) = (trainable(&model(DType::F32), Recompute::Cheap), batch(4, VOCABULARY, &[20]));
    let [mut first, mut second] = [(); 2].map(|()| CpuLearner::new(&graph, &LESSON).unwrap());
    pass(&mut first, &batch, Pass::Update(ADAMW));
    pass(&mut first, &batch, Pass::Accumulate);
    for (&weight, state) in graph.trained().iter().flat_map(|weight| State::ALL.map(|state| (weight, state))) {
        second.write_state(weight, state, &first.read_state(weight, state).unwrap()).unwrap();
    }
    let [first, second] = [&mut first, &mut second].map(|learner| {
        (pass(learner, &batch, Pass::Update(UpdateSettings { step: 2, ..ADAMW })), states(learner, &graph, State::Weights))
    });
    assert!(first == second);
}

#[test]
fn memory_is_planned_and_grows_with_the_rows() {
    let needed = |recompute, rows| {
        let train_settings = TrainSettings { rows, longest: rows, memory: Some(1000), ..LESSON };
        CpuLearner::new(&trainable(&model(DType::F32), recompute), &train_settings)
            .err()
            .unwrap()
            .downcast::<TooLarge>()
            .unwrap()
            .needed
    };
    assert!(needed(Recompute::Cheap, 1 << 30) <= 2 * needed(Recompute::Cheap, 1 << 29));
    assert!(needed(Recompute::Layers, 1 << 20) < needed(Recompute::Cheap, 1 << 20));
    let train_settings = TrainSettings { rows: 50, longest: 50, memory: Some(needed(Recompute::Cheap, 50)), ..LESSON };
    assert_eq!(
        Some(CpuLearner::new(&trainable(&model(DType::F32), Recompute::Cheap), &train_settings).unwrap().stats().bytes),
        train_settings.memory
    );
}

#[test]
fn sizes_that_round_alike_are_given_in_full() {
    let says = |needed, budget| TooLarge { needed, budget }.to_string();
    assert_eq!(says(3 << 30, 2 << 30), "training needs 3.0 GiB, and the device allows 2.0 GiB");
    assert_eq!(says(1_048_577, 1_048_576), "training needs 1048577 bytes, and the device allows 1048576 bytes");
}

#[test]
fn the_backward_pass_stops_at_the_first_trained_weight() {
    let (model, batch) = (model(DType::F32), batch(9, VOCABULARY, &[12]));
    let last = model.nodes().iter().rfind(|node| node.layer == Some(1) && node.op.name() == "linear").unwrap().op.weights()[0];
    let graphs = [model.differentiate(&[last].into(), Recompute::Cheap).unwrap(), trainable(&model, Recompute::Cheap)];
    let backward = graphs[0].nodes().iter().map(|node| node.op.name()).skip_while(|&name| name != "cross_entropy");
    assert_eq!(Vec::from_iter(backward), ["cross_entropy", "norm_grad", "gated_silu", "gelu", "matrix_grad"]);
    let [alone, among_all] = graphs.map(|graph| {
        let mut learner = CpuLearner::new(&graph, &LESSON).unwrap();
        pass(&mut learner, &batch, Pass::Accumulate);
        learner.read_state(last, State::Gradient).unwrap()
    });
    assert!(alone == among_all);
}

#[test]
fn misuse_is_refused() {
    assert_refused(CpuLearner::new(&model(DType::F32), &LESSON), &["no loss"]);
    let graph = model(DType::F32).differentiate(&[Weight(1)].into(), Recompute::Cheap).unwrap();
    let mut learner = CpuLearner::new(&graph, &TrainSettings { longest: 200, ..LESSON }).unwrap();
    assert_refused(learner.submit(&batch(5, VOCABULARY, &[101]), Pass::Evaluate), &["1 to 100 tokens"]);
    assert_refused(learner.submit(&batch(5, 1 << 20, &[9]), Pass::Evaluate), &["past the vocabulary"]);
    assert_refused(learner.collect(), &["no pass"]);
    assert_refused(learner.read_state(Weight(0), State::Weights), &["not trained"]);
    assert_refused(learner.write_state(Weight(1), State::Mean, &[0.0]), &["7000 values, not 1"]);
    let masked = Batch { weights: vec![0.0; 9], ..batch(5, VOCABULARY, &[9]) };
    assert_eq!(pass(&mut learner, &masked, Pass::Update(ADAMW)), Outcome { loss: 0.0, grad_norm: 0.0 });
}
