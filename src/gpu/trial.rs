//! Runs a small model with a set of variants, to learn whether they are right on a device and how fast they are.

use super::{Device, Gpu, GpuLearner, Variant, Variants};
use crate::{
    graph::{
        Backend, Batch, Graph, Learner, Lesson, Lookup, Math, PAGE, Pass, Pick, Recompute, Rule, Settings, State, Step, Token,
        Weight,
    },
    tensor::{DType, Tensor},
};
use anyhow::{Context, Result};
use std::time::{Duration, Instant};

/// Of the largest value. Rounding activations moves results by under 1%; a broken kernel moves them by about 100%.
const TOLERANCE: f32 = 0.03;

/// Rows are independent, so the ones that are compared must reach every part of a tile.
const PICK_EVERY: usize = 3;

pub struct Trial {
    /// Each list is compared on its own scale.
    results: [Vec<f32>; 2],
    pub time: Duration,
}

impl Trial {
    /// Runs the kind of step that `subject` speeds up.
    pub fn run(device: &Device, variants: &Variants, subject: Variant) -> Result<Self> {
        // A real GPU needs more work than its dispatches cost. A software one would take minutes over that much.
        let (width, layers, many_rows, rounds) = if device.adapter.is_software() { (100, 1, 40, 3) } else { (1020, 4, 500, 8) };
        let rows = if matches!(subject, Variant::Coop | Variant::Dot4Tiled) { many_rows } else { 1 };
        let graph = chain(width, layers);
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
        let gradient = if subject == Variant::Coop { gradient(device, variants)? } else { Vec::new() };
        Ok(Self { results: [logits, gradient], time })
    }

    pub fn agrees_with(&self, reference: &Self) -> bool {
        self.results.iter().zip(&reference.results).all(|(ours, theirs)| {
            let limit = TOLERANCE * theirs.iter().fold(0.0, |peak, value| value.abs().max(peak));
            ours.iter().zip(theirs).all(|(ours, theirs)| (ours - theirs).abs() <= limit)
        })
    }
}

/// That of a tied embedding, which takes the product in all three orientations.
fn gradient(device: &Device, variants: &Variants) -> Result<Vec<f32>> {
    let (rows, table) = (40, Weight(0));
    let graph = chain(100, 0).differentiate(&[table].into(), Recompute::Cheap)?;
    let lesson = Lesson { math: Math::Fast, rows, longest: rows, memory: None, keep_values: false, profile: false };
    let mut learner = GpuLearner::new(device, variants, &graph, &lesson)?;
    let tokens: Vec<_> = (0..rows as u32).collect();
    let targets = tokens.iter().map(|token| 2 * token + 1).collect();
    learner.submit(&Batch { tokens, targets, weights: vec![1.0; rows], lengths: vec![rows] }, Pass::Accumulate)?;
    learner.collect()?;
    learner.read_state(table, State::Gradient)
}

/// Feed-forward blocks in int8. On a real GPU their two matrices get the large and the small tiles.
fn chain(width: usize, layers: usize) -> Graph {
    let mut g = Graph::default();
    let matrix = |g: &mut Graph, rows: usize, cols: usize| {
        let (spread, seed) = ((3.0 / cols as f32).sqrt(), g.weights().len() as u64);
        g.weight("matrix", Tensor::random(rows, cols, -spread..spread, seed).convert(DType::Q8))
    };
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
