//! Muon, and the gradients that a learner sends to other ranks.

use super::{
    training::{ADAMW, backward, batch, feed_forward, learner, pass, setups, states, train_settings},
    *,
};
use crate::{
    cpu::CpuLearner,
    gpu::GpuLearner,
    graph::{Learner, Method, Pass, State, UpdateSettings},
    testing::assert_refused,
    verify::largest_error,
};

/// A tall and a wide hidden matrix, each of several tiles.
fn with_muon() -> Graph {
    let mut graph = feed_forward(1.0, 70, DType::F32);
    graph.use_muon();
    backward(&graph)
}

#[test]
fn muon_agrees_and_halts_on_a_gradient_that_is_not_finite() {
    let graph = with_muon();
    let hidden = Vec::from_iter(graph.trained().iter().copied().filter(|&weight| graph.method(weight) == Method::Muon));
    assert_eq!(hidden.len(), 2);
    for setup in setups() {
        let train_settings = train_settings(setup.math, 20);
        let (mut gpu, mut cpu) = (learner(&setup, &graph, &train_settings), CpuLearner::new(&graph, &train_settings).unwrap());
        let [found, expected] = [&mut gpu as &mut dyn Learner, &mut cpu].map(|learner| {
            for step in 1..=2 {
                for &weight in &hidden {
                    let gradient = Tensor::random(70, 200, -1.0..1.0, (step + 2 * weight.0) as u64).to_f32();
                    learner.write_state(weight, State::Gradient, &gradient).unwrap();
                }
                learner.submit_update(UpdateSettings { step, lr: 1.0, ..ADAMW }).unwrap();
                assert_eq!(learner.collect().unwrap().loss, 0.0);
            }
            Vec::from_iter(Method::Muon.states().iter().flat_map(|&state| states(learner, &graph, state)))
        });
        for (found, expected) in found.iter().zip(&expected) {
            let error = largest_error(found, expected, expected.len());
            assert!(error <= setup.tolerance(), "off by {error} with {setup:?}");
        }

        for weight in [f32::NAN, 0.05] {
            pass(&mut gpu, &batch(&[20], weight), Pass::Update(ADAMW));
        }
        assert!(Method::Muon.states().iter().flat_map(|&state| states(&mut gpu, &graph, state)).eq(found));
        assert_refused(gpu.read_state(hidden[0], State::Variance), &["no Variance"]);
    }
}

#[test]
fn muon_refuses_a_matrix_past_the_binding_limit() {
    let setup = Setup { binding_limit: Some(50_000), ..Setup::baseline() };
    let loaded = GpuLearner::load(&setup.device(), setup.target(), &with_muon(), &train_settings(Math::Exact, 20), true);
    assert_refused(loaded, &["Muon", "one buffer", "`Job::optimizer = adamw`"]);
}

#[test]
fn gradients_are_sent_complete_and_an_update_may_follow_alone() {
    // One table is both the embedding and the head, and that of the positions comes in two parts.
    let setup = Setup { binding_limit: Some(256 * 256), ..Setup::baseline() };
    let (graph, train_settings) = (backward(&transformer(DType::F32, HEADS, None)), train_settings(Math::Exact, 20));
    let (groups, batch) = (graph.gradient_groups(), batch(&[13, 7], 0.05));
    assert_eq!(Vec::from_iter(groups.iter().map(|group| graph[group.last].layer)), [None, Some(1), Some(0), None]);
    let (mut gpu, mut cpu) = (learner(&setup, &graph, &train_settings), CpuLearner::new(&graph, &train_settings).unwrap());
    for learner in [&mut gpu as &mut dyn Learner, &mut cpu] {
        let still = UpdateSettings { lr: 0.0, ..ADAMW };
        let (whole, mut sent) = (pass(learner, &batch, Pass::Update(still)), Vec::new());
        learner.submit_and_send(&batch, &mut |gradients| sent.push(gradients)).unwrap();
        assert_eq!(learner.collect().unwrap().loss, whole.loss);
        let mut read = |weight: &Weight| learner.read_state(*weight, State::Gradient).unwrap();
        assert!(groups.iter().map(|group| Vec::from_iter(group.weights.iter().flat_map(&mut read))).eq(sent));
        learner.submit_update(still).unwrap();
        assert_eq!(learner.collect().unwrap().grad_norm, whole.grad_norm);
    }
}
