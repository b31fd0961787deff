//! Mixtures of experts, forward and backward, against f64.

use super::{
    learner::{LESSON, assert_near, batch, pass, trainable},
    *,
};
use crate::{
    cpu::CpuLearner,
    graph::{Batch, Learner, Pass, Recompute, State, TrainSettings},
};

const VOCAB: usize = 23;

/// An embedding, one mixture with biases and a scale beside a residual, and a head.
#[derive(Clone, Copy, Debug)]
struct Mixture {
    width: usize,
    ffn: usize,
    experts: usize,
    used: usize,
}

fn dot(a: &[f64], b: &[f64]) -> f64 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

impl Mixture {
    /// The weights come in the order that [`Self::logits`] names them.
    fn graph(self, dtype: DType, rng: &mut Rng) -> Graph {
        let (Self { width, ffn, experts, used }, mut graph) = (self, Graph::default());
        let g = &mut graph;
        let x = input(g, width, &random(rng, VOCAB * width, (3.0 / width as f32).sqrt()));
        g.set_layer(Some(0));
        let [router, scale] =
            [(width, experts), (experts, 1)].map(|(cols, rows)| weight(g, cols, &random(rng, rows * cols, 2.0)));
        let scores = g.linear(x, router, None);
        let routing = g.route(scores, used, Some(scale));
        let mut linear = |g: &mut Graph, x: Value, out: usize| {
            let stacked = g.weight("stacked", matrix(rng, experts * out, g[x].width, dtype));
            let bias = weight(g, experts * out, &random(rng, experts * out, 0.5));
            g.expert_linear(x, routing, stacked, Some(bias))
        };
        let [gate, up] = [(); 2].map(|()| linear(g, x, ffn));
        let hidden = g.gated_silu(gate, up);
        let results = linear(g, hidden, width);
        let update = g.combine(results, routing);
        let x = g.add(x, update);
        g.set_layer(None);
        let head = weight(g, width, &random(rng, VOCAB * width, 1.0 / (width as f32).sqrt()));
        g.linear(x, head, None);
        graph
    }

    fn logits(self, weights: &[Vec<f64>], token: u32) -> Vec<f64> {
        let [table, router, scale, gate, gate_bias, up, up_bias, down, down_bias, head] = weights else { unreachable!() };
        let linear = |matrix: &[f64], bias: &[f64], expert: usize, x: &[f64]| {
            let out = bias.len() / self.experts;
            Vec::from_iter((expert * out..(expert + 1) * out).map(|row| dot(&matrix[row * x.len()..], x) + bias[row]))
        };
        let x = &table[token as usize * self.width..][..self.width];
        let mut scores = Vec::from_iter(router.chunks(self.width).map(|row| dot(row, x)).enumerate());
        scores.sort_by(|a, b| b.1.total_cmp(&a.1));
        scores.truncate(self.used);
        let (total, mut y) = (scores.iter().map(|(_, score)| score.exp()).sum::<f64>(), x.to_vec());
        for (expert, score) in scores {
            let both = linear(gate, gate_bias, expert, x).into_iter().zip(linear(up, up_bias, expert, x));
            let hidden = Vec::from_iter(both.map(|(gate, up)| gate / (1.0 + (-gate).exp()) * up));
            for (y, result) in y.iter_mut().zip(linear(down, down_bias, expert, &hidden)) {
                *y += score.exp() / total * scale[expert] * result;
            }
        }
        head.chunks(self.width).map(|row| dot(row, &y)).collect()
    }

    fn loss(self, weights: &[Vec<f64>], batch: &Batch) -> f64 {
        let logits = Vec::from_iter((0..VOCAB as u32).map(|token| self.logits(weights, token)));
        let row = |((&token, &target), &weight): ((&u32, &u32), &f32)| {
            let logits = &logits[token as usize];
            (logits.iter().map(|logit| logit.exp()).sum::<f64>().ln() - logits[target as usize]) * f64::from(weight)
        };
        batch.tokens.iter().zip(&batch.targets).zip(&batch.weights).map(row).sum()
    }
}

fn step_of(tokens: &[u32]) -> Step {
    let mut step = Step::default();
    step.push(tokens.iter().copied().map(Token::Id), 0, &Vec::from_iter(0..64));
    step
}

#[test]
fn a_mixture_gives_the_same_bits_alone_and_in_any_batch() {
    let mut rng = Rng::with_seed(31);
    // The last has every token take every expert, so that a group is more than one tile.
    let cases = [(DType::F32, 37, 70, 7, 3), (DType::Q4K, 40, 19, 9, 1), (DType::Bf16, 6, 5, 40, 4), (DType::Q8, 33, 7, 2, 2)];
    for (dtype, width, ffn, experts, used) in cases {
        let mixture = Mixture { width, ffn, experts, used };
        let (graph, tokens) = (mixture.graph(dtype, &mut rng), Vec::from_iter((0..270).map(|_| rng.u32(..VOCAB as u32))));
        let weights = widened(&graph);
        for (math, level) in MATHS.into_iter().flat_map(|math| levels().into_iter().map(move |level| (math, level))) {
            let mut cpu = Cpu::on(&graph, &Settings { rows: 270, ..settings(math) }, level, 2).unwrap();
            let case = format!("{mixture:?} in {dtype} and {math:?} on {}", cpu.device());
            let together = run(&mut cpu, &graph, &step_of(&tokens[..if experts == used { 270 } else { 30 }])).0;
            for (&token, found) in tokens.iter().zip(together.chunks(VOCAB)).step_by(9) {
                let expected = mixture.logits(&weights, token);
                let size = expected.iter().fold(1.0, |size, logit| logit.abs().max(size));
                let error = size * if math == Math::Exact { 1e-5 } else { 5e-4 };
                assert_close(found, &Vec::from_iter(expected.into_iter().map(|logit| (logit, error))), &case);
                assert_eq!(run(&mut cpu, &graph, &step_of(&[token])).0, found, "{case}");
            }
        }
    }
}

#[test]
fn a_tie_goes_to_the_lower_expert_and_nan_beats_everything() {
    let mut graph = Graph::default();
    let scores = input(&mut graph, 5, &[1.0, 2.0, 2.0, -3.0, 1.0, f32::INFINITY, 0.0, -1.0, -f32::NAN, 7.0]);
    graph.route(scores, 3, None);
    for mut cpu in cpus(&graph, Math::Exact) {
        assert_eq!(run(&mut cpu, &graph, &counting(2, 0)).0, [1.0, 2.0, 0.0, 3.0, 0.0, 4.0]);
    }
}

#[test]
fn a_mixture_s_gradients_are_the_slopes_of_its_loss() {
    let (mut rng, mixture) = (Rng::with_seed(32), Mixture { width: 10, ffn: 7, experts: 30, used: 3 });
    for (dtype, recompute) in [(DType::F32, Recompute::Cheap), (DType::F32, Recompute::Layers), (DType::Q4, Recompute::Cheap)] {
        let (graph, batch) = (mixture.graph(dtype, &mut rng), batch(5, VOCAB as _, &[25, 4]));
        // Packed experts stay frozen, as under a LoRA.
        let differentiated = match dtype {
            DType::F32 => trainable(&graph, recompute),
            _ => graph.differentiate(&[Weight(0)].into(), recompute).unwrap(),
        };
        let mut learner = CpuLearner::on(&differentiated, &TrainSettings { longest: 25, ..LESSON }, Level::new(), 2).unwrap();
        let (weights, case) = (widened(&graph), format!("{dtype} and {recompute:?}"));
        assert_near(&[pass(&mut learner, &batch, Pass::Accumulate).loss], &[mixture.loss(&weights, &batch) as f32], 2e-6, &case);
        for &weight in differentiated.trained() {
            let direction = Vec::from_iter(weights[weight.0].iter().map(|_| 2.0 * rng.f64() - 1.0));
            let [ahead, behind] = [1e-7, -1e-7].map(|step| {
                let mut moved = weights.clone();
                moved[weight.0].iter_mut().zip(&direction).for_each(|(weight, direction)| *weight += step * direction);
                mixture.loss(&moved, &batch)
            });
            let gradient = Vec::from_iter(learner.read_state(weight, State::Gradient).unwrap().into_iter().map(f64::from));
            let expected = ((ahead - behind) / 2e-7, 2e-5 * dot(&gradient, &gradient).sqrt());
            assert_close(&[dot(&gradient, &direction) as f32], &[expected], &format!("{case}, {weight:?}"));
        }
    }
}
