//! Muon's update against plain f64 loops.

use super::{
    learner::{LESSON, assert_near, trainable},
    *,
};
use crate::{
    cpu::CpuLearner,
    graph::{Learner, Method, Recompute, State, UpdateSettings},
    testing::{assert_refused, seeded},
};
use proptest::{prelude::prop, proptest};

type Rows = Vec<Vec<f64>>;

fn times(left: &Rows, right: &Rows) -> Rows {
    let dot = |row: &[f64], col: usize| row.iter().zip(right).map(|(left, right)| left * right[col]).sum();
    left.iter().map(|row| (0..right[0].len()).map(|col| dot(row, col)).collect()).collect()
}

fn newton_schulz(direction: &[f64], cols: usize) -> Vec<f64> {
    let norm = direction.iter().map(|value| value * value).sum::<f64>().sqrt().max(1e-7);
    let mut x: Rows = direction.chunks(cols).map(|row| row.iter().map(|value| value / norm).collect()).collect();
    for _ in 0..5 {
        let gram = times(&x, &(0..cols).map(|col| x.iter().map(|row| row[col]).collect()).collect());
        let cubed = times(&gram, &x);
        let fifth = times(&gram, &cubed);
        for (x, (cubed, fifth)) in x.iter_mut().flatten().zip(cubed.concat().into_iter().zip(fifth.concat())) {
            *x = 3.4445 * *x - 4.775 * cubed + 2.0315 * fifth;
        }
    }
    x.concat()
}

/// An embedding, one hidden matrix of this shape with a bias, and a head.
fn graph(rows: usize, cols: usize) -> (Graph, [Weight; 4]) {
    let mut g = Graph::default();
    let weights = [[3, cols], [rows, cols], [1, rows], [3, rows]]
        .map(|[rows, cols]| g.weight("random", Tensor::random(rows, cols, -0.1..0.1, 1)));
    let x = g.embed(weights[0], Lookup::Token);
    let x = g.linear(x, weights[1], Some(weights[2]));
    g.linear(x, weights[3], None);
    g.use_muon();
    (trainable(&g, Recompute::Cheap), weights)
}

proptest! {
    #![proptest_config(seeded(16))]

    #[test]
    fn clipped_steps_match_f64(rows in 1..70usize, cols in 1..70usize, size in prop::sample::select(&[1e-3f32, 1.0, 1e3]), seed: u64) {
        let ((graph, [_, weight, ..]), mut rng) = (graph(rows, cols), Rng::with_seed(seed));
        let mut learners = Vec::from_iter(levels().into_iter().map(|level| CpuLearner::on(&graph, &LESSON, level, 2).unwrap()));
        let (mut w, mut m) = (Vec::from_iter(graph[weight].to_f32().into_iter().map(f64::from)), vec![0.0; rows * cols]);
        for step in 1..=2 {
            let gradient = random(&mut rng, rows * cols, size);
            let clipping = (2.0 / (gradient.iter().map(|&g| f64::from(g).powi(2)).sum::<f64>().sqrt() + 1e-6)).min(1.0);
            let direction = Vec::from_iter(m.iter_mut().zip(&gradient).map(|(m, &g)| {
                *m = 0.75 * *m + 0.25 * f64::from(g) * clipping;
                0.75 * *m + 0.25 * f64::from(g) * clipping
            }));
            for (w, x) in w.iter_mut().zip(newton_schulz(&direction, cols)) {
                *w = *w * (1.0 - 0.5 * 0.25) - 0.5 * 0.2 * (rows.max(cols) as f64).sqrt() * x;
            }
            for learner in &mut learners {
                learner.write_state(weight, State::Gradient, &gradient).unwrap();
                learner.submit_update(UpdateSettings { step, lr: 0.5, beta1: 0.75, beta2: 0.9, weight_decay: 0.25, clip: 2.0 }).unwrap();
                for (state, expected) in [(State::Weights, &w), (State::Mean, &m), (State::Gradient, &vec![0.0; m.len()])] {
                    let expected = Vec::from_iter(expected.iter().map(|&value| value as f32));
                    assert_near(&learner.read_state(weight, state).unwrap(), &expected, 1e-4, &format!("{state:?}"));
                }
            }
        }
    }
}

#[test]
fn only_hidden_matrices_use_it_and_they_have_no_variance() {
    let (graph, weights) = graph(5, 7);
    assert_eq!(weights.map(|weight| graph.method(weight)), [Method::AdamW, Method::Muon, Method::Adam, Method::AdamW]);
    let mut learner = CpuLearner::new(&graph, &LESSON).unwrap();
    assert_refused(learner.read_state(weights[1], State::Variance), &["Muon", "no Variance"]);
    // A gradient of zero has no direction.
    learner.submit_update(UpdateSettings { step: 1, lr: 1.0, beta1: 0.9, beta2: 0.9, weight_decay: 0.0, clip: 1.0 }).unwrap();
    assert_eq!(learner.read_state(weights[1], State::Weights).unwrap(), graph[weights[1]].to_f32());
}
