//! Runs a small model with a set of variants, to learn whether they are right on a device and how fast they are.

use super::{Device, Gpu, GpuLearner, Variant, Variants, Workload};
use crate::{
    graph::{
        Backend, Batch, Graph, Heads, Learner, Lesson, Lookup, Math, PAGE, Pass, Pick, Recompute, Rule, Settings, State, Step,
        Token, Weight,
    },
    tensor::{DType, Tensor},
    verify::largest_error,
};
use anyhow::{Context, Result};
use std::time::{Duration, Instant};

/// Of the largest value. Rounding activations moves results by under 1%; a broken kernel moves them by about 100%.
const TOLERANCE: f32 = 0.03;

/// Rows are independent, so the ones that are compared must reach every part of a tile.
const PICK_EVERY: usize = 3;

pub struct Trial {
    /// Each list is compared on its own scale.
    results: Vec<Vec<f32>>,
    pub time: Duration,
}

impl Trial {
    /// Runs the kind of step that `subject` speeds up.
    pub fn run(device: &Device, variants: &Variants, subject: Variant) -> Result<Self> {
        // A real GPU needs more work than its dispatches cost. A software one would take minutes over that much.
        let (width, layers, many_rows, rounds) = if device.adapter.is_software() { (100, 1, 40, 3) } else { (1020, 4, 500, 8) };
        let rows = if subject.workloads().contains(&Workload::Prefill) { many_rows } else { 1 };
        // Lavapipe also takes minutes to compile wide heads for its matrices.
        let head = if device.adapter.is_software() { 32 } else { 64 };
        let graph = if subject == Variant::CoopAttention { attention(width, layers, head) } else { chain(width, layers) };
        let mut gpu = Gpu::new(device, variants, &graph, &Settings::new(Math::Fast, rows, rows.div_ceil(PICK_EVERY), rows))?;

        let mut step = Step::default();
        let pages: Vec<_> = (0..rows.div_ceil(PAGE) as u32).collect();
        step.push((0..rows).map(|row| Token::Id((row % width) as u32)), 0, &pages);
        step.picks.extend((0..rows).step_by(PICK_EVERY).map(|row| Pick { row, rule: Rule::GREEDY }));

        let (mut time, mut choices) = (Duration::MAX, Vec::new());
        for _ in 0..rounds {
            let (start, steps) = (Instant::now(), gpu.capacity().steps);
            (0..steps).try_for_each(|_| gpu.submit(&step))?;
            (0..steps).try_for_each(|_| gpu.collect(&mut choices))?;
            time = time.min(start.elapsed());
        }
        let mut logits = gpu.read(graph.logits())?.context("logits are always kept")?;
        logits.extend(choices.iter().map(|choice| choice.logprob));
        let mut results = match subject {
            // A tied embedding takes the product in all three orientations.
            Variant::Coop => gradients(device, variants, &chain(100, 0))?,
            Variant::CoopAttention => gradients(device, variants, &attention(100, 1, head))?,
            _ => Vec::new(),
        };
        results.push(logits);
        Ok(Self { results, time })
    }

    pub fn agrees_with(&self, reference: &Self) -> bool {
        self.results.iter().zip(&reference.results).all(|(ours, theirs)| largest_error(ours, theirs, theirs.len()) <= TOLERANCE)
    }
}

/// Those of every weight that `model` reads.
fn gradients(device: &Device, variants: &Variants, model: &Graph) -> Result<Vec<Vec<f32>>> {
    let (rows, trained) = (40, model.nodes().iter().flat_map(|node| node.op.weights()).collect());
    let graph = model.differentiate(&trained, Recompute::Cheap)?;
    let lesson = Lesson { math: Math::Fast, rows, longest: rows, memory: None, keep_values: false, profile: false };
    let mut learner = GpuLearner::new(device, variants, &graph, &lesson)?;
    let tokens: Vec<_> = (0..rows as u32).collect();
    let targets = tokens.iter().map(|token| 2 * token + 1).collect();
    learner.submit(&Batch { tokens, targets, weights: vec![1.0; rows], lengths: vec![rows] }, Pass::Accumulate)?;
    learner.collect()?;
    trained.into_iter().map(|weight| learner.read_state(weight, State::Gradient)).collect()
}

fn matrix(g: &mut Graph, rows: usize, cols: usize) -> Weight {
    let (spread, seed) = ((3.0 / cols as f32).sqrt(), g.weights().len() as u64);
    g.weight("matrix", Tensor::random(rows, cols, -spread..spread, seed).convert(DType::Q8))
}

/// Attention with hardly any other work. Queries, keys and values each have a gain, which shows their gradient.
fn attention(vocab: usize, layers: usize, size: usize) -> Graph {
    let (mut g, count) = (Graph::default(), vocab.div_ceil(size));
    let table = matrix(&mut g, vocab, size * count);
    let gains = [1, 2, 3].map(|seed| g.weight("gain", Tensor::random(1, size * count, -1.5..1.5, seed)));
    let mut x = g.embed(table, Lookup::Token);
    for _ in 0..layers {
        let [q, k, v] = gains.map(|gain| g.rms_norm(x, gain, 1e-5));
        let update = g.attention(q, k, v, Heads { query: count, kv: count, size });
        x = g.add(x, update);
    }
    let picked = g.select_rows(x);
    g.linear(picked, table, None);
    g
}

/// Feed-forward blocks in int8. On a real GPU their two matrices get the large and the small tiles.
fn chain(width: usize, layers: usize) -> Graph {
    let mut g = Graph::default();
    let (table, gain) = (matrix(&mut g, width, width), g.weight("gain", Tensor::random(1, width, 0.5..1.5, 0)));
    let mut x = g.embed(table, Lookup::Token);
    for _ in 0..layers {
        let (up, down) = (matrix(&mut g, 4 * width, width), matrix(&mut g, width, 4 * width));
        let normed = g.rms_norm(x, gain, 1e-5);
        let hidden = g.linear(normed, up, None);
        let update = g.linear(hidden, down, None);
        x = g.add(x, update);
    }
    let picked = g.select_rows(x);
    g.linear(picked, table, None);
    g
}
