//! The backward ops on shapes and types that the reference models lack, against f64.

use super::{
    learner::{LESSON, assert_near, batch, pass, trainable},
    *,
};
use crate::{
    cpu::CpuLearner,
    graph::{AttentionSpec, Batch, Heads, Learner, Op, Pass, Recompute, State, TrainSettings},
};

type Rows = Vec<Vec<f64>>;

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn softmax(scores: Vec<f64>) -> Vec<f64> {
    let total: f64 = scores.iter().map(|score| score.exp()).sum();
    scores.iter().map(|score| score.exp() / total).collect()
}

/// The loss of a graph of embeddings, linears, element-wise ops, RoPE and attention, by the formulas.
fn loss(graph: &Graph, weights: &[Vec<f64>], batch: &Batch) -> f64 {
    let mut values: Vec<Rows> = Vec::new();
    for node in graph.nodes() {
        if let Op::Recurrent(op) = node.op {
            let sequences = batch.sequences().flat_map(|rows| recurrent::by_formula(op, weights, |x| &values[x.0][rows.clone()]));
            values.push(sequences.collect());
            continue;
        }
        let row = |first: usize, row: usize| match node.op {
            Op::Embed { table, .. } => weights[table.0][batch.tokens[row] as usize * node.width..][..node.width].to_vec(),
            Op::Linear { x, weight, .. } => weights[weight.0].chunks(graph[x].width).map(|w| dot(w, &values[x.0][row])).collect(),
            Op::Attention { q, k, v, spec: AttentionSpec { heads, window, scale, sinks, .. } } => {
                let first = (first..=row).find(|key| window.is_none_or(|window| row - key < window.get())).unwrap();
                Vec::from_iter(values[q.0][row].chunks(heads.size).enumerate().flat_map(|(head, q)| {
                    let (at, values) = (head / heads.group() * heads.size, &values);
                    let scores = values[k.0][first..=row].iter().map(|k| dot(q, &k[at..]) * f64::from(scale));
                    let p = softmax(scores.chain(sinks.map(|sinks| weights[sinks.0][head])).collect());
                    (at..at + heads.size)
                        .map(move |channel| p.iter().zip(&values[v.0][first..=row]).map(|(p, v)| p * v[channel]).sum())
                }))
            }
            Op::Rope { x, ref rope } => super::rope::rotated(&values[x.0][row], rope, row - first),
            _ => elementwise::row_of(node, |x| &values[x.0][row], weights),
        };
        values.push(batch.sequences().flat_map(|rows| rows.clone().map(move |at| row(rows.start, at))).collect());
    }
    let rows = values.pop().unwrap().into_iter().zip(&batch.targets).zip(&batch.weights);
    rows.map(|((logits, &target), &weight)| -softmax(logits)[target as usize].ln() * f64::from(weight)).sum()
}

/// Compares the loss, and each trained weight's gradient along random directions with the loss's central difference.
pub fn check(graph: &Graph, differentiated: &Graph, batch: &Batch, case: &str) {
    let weights = widened(graph);
    let (mut rng, mut slopes) = (Rng::with_seed(12), Vec::new());
    for &weight in differentiated.trained().iter().flat_map(|weight| [weight; 2]) {
        let direction = Vec::from_iter(weights[weight.0].iter().map(|_| 2.0 * rng.f64() - 1.0));
        let [ahead, behind] = [1e-6, -1e-6].map(|step| {
            let mut moved = weights.clone();
            moved[weight.0].iter_mut().zip(&direction).for_each(|(weight, direction)| *weight += step * direction);
            loss(graph, &moved, batch)
        });
        slopes.push((weight, direction, (ahead - behind) / 2e-6));
    }
    let expected = loss(graph, &weights, batch) as f32;
    for level in levels() {
        let mut learner = CpuLearner::on(differentiated, &TrainSettings { longest: 300, ..LESSON }, level, 2).unwrap();
        let case = format!("{case} on {}", learner.device());
        assert_near(&[pass(&mut learner, batch, Pass::Accumulate).loss], &[expected], 2e-6, &case);
        for (weight, direction, slope) in &slopes {
            let gradient = Vec::from_iter(learner.read_state(*weight, State::Gradient).unwrap().into_iter().map(f64::from));
            let error = 2e-5 * dot(&gradient, &gradient).sqrt();
            assert_close(&[dot(&gradient, direction) as f32], &[(*slope, error)], &format!("{case}, {weight:?}"));
        }
    }
}

pub fn linear(g: &mut Graph, rng: &mut Rng, x: Value, width: usize) -> Value {
    let cols = g[x].width;
    let matrix = weight(g, cols, &random(rng, width * cols, (4.0 / cols as f32).sqrt()));
    g.linear(x, matrix, None)
}

#[test]
fn attention_with_normed_heads_that_differ_by_layer() {
    let (mut rng, mut graph) = (Rng::with_seed(13), Graph::default());
    let g = &mut graph;
    let mut x = input(g, 10, &random(&mut rng, 20 * 10, 1.0));
    for (layer, (query, kv, size)) in [(6, 2, 6), (1, 1, 40), (3, 1, 17)].into_iter().enumerate() {
        g.set_layer(Some(layer));
        let [q, k, v] = [query, kv, kv].map(|count| linear(g, &mut rng, x, count * size));
        let [q, k] = [q, k].map(|x| {
            let gain = weight(g, size, &random(&mut rng, size, 2.0));
            g.rms_norm(x, gain, 0.1)
        });
        x = g.attention(q, k, v, Heads { query, kv, size });
    }
    g.set_layer(None);
    linear(g, &mut rng, x, 20);
    check(&graph, &trainable(&graph, Recompute::Layers), &batch(6, 20, &[53, 1, 16, 7]), "attention");
}

#[test]
fn attention_with_windows_and_scales() {
    let (mut rng, mut graph) = (Rng::with_seed(16), Graph::default());
    let (g, heads) = (&mut graph, Heads { query: 2, kv: 1, size: 6 });
    let mut x = input(g, 10, &random(&mut rng, 20 * 10, 1.0));
    for (window, scale) in [(2, 1.0), (16, 0.7), (21, 0.2), (usize::MAX, 0.5)] {
        let [q, k, v] = [2, 1, 1].map(|count| linear(g, &mut rng, x, count * heads.size));
        x = g.attention_with(q, k, v, AttentionSpec { window: window.try_into().ok(), scale, ..AttentionSpec::new(heads) });
    }
    linear(g, &mut rng, x, 20);
    check(&graph, &trainable(&graph, Recompute::Cheap), &batch(9, 20, &[61, 1, 17]), "windows");
}

#[test]
fn attention_with_sinks_partial_rope_and_shared_keys_and_values() {
    let (mut rng, mut graph) = (Rng::with_seed(17), Graph::default());
    let (g, heads) = (&mut graph, Heads { query: 3, kv: 1, size: 10 });
    let rope = super::rope::partial(&mut rng, heads.size, 3, crate::graph::Pairing::HalfSplit);
    let mut x = input(g, 10, &random(&mut rng, 20 * 10, 1.0));
    g.set_layer(Some(0));
    let [k, v] = [(); 2].map(|()| linear(g, &mut rng, x, heads.size));
    let k = g.rope_with(k, crate::graph::RopeSpec { temperature: None, ..rope.clone() });
    for layer in 0..3 {
        g.set_layer(Some(layer));
        let q = linear(g, &mut rng, x, 3 * heads.size);
        let (q, sinks) = (g.rope_with(q, rope.clone()), weight(g, 3, &random(&mut rng, 3, 2.0)));
        x = g.attention_with(q, k, v, AttentionSpec { sinks: Some(sinks), ..AttentionSpec::new(heads) });
    }
    g.set_layer(None);
    linear(g, &mut rng, x, 20);
    for recompute in [Recompute::Cheap, Recompute::Layers] {
        check(&graph, &trainable(&graph, recompute), &batch(10, 20, &[21, 1, 7]), "sinks");
    }
}

#[test]
fn gates_scales_slices_and_a_soft_cap_on_the_logits() {
    let (mut rng, mut graph) = (Rng::with_seed(17), Graph::default());
    let g = &mut graph;
    let mut x = input(g, 18, &random(&mut rng, 20 * 18, 1.0));
    for (activation, gates) in elementwise::ACTIVATIONS.into_iter().zip([18, 3, 1].into_iter().cycle()) {
        let wide = linear(g, &mut rng, x, 25);
        let (gate, up) = (g.slice(wide, 0..gates), g.slice(wide, 5..23));
        let (gated, alone) = (g.gated(gate, up, activation), g.activate(x, activation));
        let sum = g.add(gated, alone);
        let gain = weight(g, 6, &random(&mut rng, 6, 0.5));
        x = g.rms_norm_with_offset(sum, gain, 1.0, 0.1);
    }
    x = g.rms_norm_without_gain(x, 9, 0.1);
    for width in [1, 18] {
        let factors = weight(g, width, &random(&mut rng, width, 2.0));
        x = g.scale_by(x, factors);
    }
    x = g.scale(x, 1.5);
    let logits = linear(g, &mut rng, x, 20);
    g.soft_cap(logits, 1.5);
    check(&graph, &trainable(&graph, Recompute::Cheap), &batch(5, 20, &[9]), "element-wise");
}

#[test]
fn matrices_larger_than_a_tile() {
    let (mut rng, mut graph) = (Rng::with_seed(14), Graph::default());
    let x = input(&mut graph, 5, &random(&mut rng, 7 * 5, 1.0));
    [1601, 3, 141, 7].into_iter().fold(x, |x, width| linear(&mut graph, &mut rng, x, width));
    check(&graph, &trainable(&graph, Recompute::Cheap), &batch(7, 7, &[300, 99]), "large");
}

#[test]
fn gradients_flow_through_frozen_weights_of_every_type() {
    let mut rng = Rng::with_seed(15);
    for dtype in dtypes() {
        let mut graph = Graph::default();
        let mut x = input(&mut graph, 300, &random(&mut rng, 9 * 300, 0.02));
        for (rows, cols) in [(261, 300), (9, 261)] {
            let frozen = graph.weight("frozen", matrix(&mut rng, rows, cols, dtype));
            x = graph.linear(x, frozen, None);
        }
        let differentiated = graph.differentiate(&[Weight(0)].into(), Recompute::Cheap).unwrap();
        assert_eq!(differentiated[Weight(2)].dtype(), dtype);
        check(&graph, &differentiated, &batch(8, 9, &[20]), &format!("{dtype:?}"));
    }
}
