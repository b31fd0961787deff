//! Runs a small model with a set of variants, to learn whether they are right on a device and how fast they are.

use super::{Device, Gpu, Variant, Variants};
use crate::{
    graph::{Backend, Draw, Graph, Lookup, Math, PAGE, Pick, Rule, Sampling, Settings, Step, Token},
    tensor::{DType, Tensor},
};
use anyhow::{Context, Result};
use std::time::{Duration, Instant};

/// Of the largest logit. Rounding activations moves results by under 1%; a broken kernel moves them by about 100%.
const TOLERANCE: f32 = 0.03;

pub struct Trial {
    logits: Vec<f32>,
    logprob: f32,
    pub time: Duration,
}

impl Trial {
    /// Runs the kind of step that `subject` speeds up.
    pub fn run(device: &Device, variants: &Variants, subject: Variant) -> Result<Self> {
        // A real GPU needs more work than its dispatches cost. A software one would take minutes over that much.
        let (width, layers, many_rows, rounds) = if device.adapter.is_software() { (200, 1, 40, 3) } else { (2040, 8, 500, 8) };
        let rows = if matches!(subject, Variant::Coop | Variant::Dot4Tiled) { many_rows } else { 1 };
        let graph = chain(width, layers);
        let settings = Settings { math: Math::Fast, rows, picks: 1, cells: rows, memory: None, keep_values: false, profile: false };
        let mut gpu = Gpu::new(device, variants, &graph, &settings)?;

        let mut step = Step::default();
        let pages: Vec<_> = (0..rows.div_ceil(PAGE) as u32).collect();
        step.push((0..rows).map(|row| Token::Id((row % width) as u32)), 0, &pages);
        step.picks.push(Pick { row: rows - 1, rule: Rule::Sample(Draw { sampling: Sampling::GREEDY, coin: 0.0 }) });

        let (mut time, mut choices) = (Duration::MAX, Vec::new());
        for _ in 0..rounds {
            let (start, steps) = (Instant::now(), gpu.capacity().steps);
            (0..steps).try_for_each(|_| gpu.submit(&step))?;
            (0..steps).try_for_each(|_| gpu.collect(&mut choices))?;
            time = time.min(start.elapsed());
        }
        Ok(Self { logits: gpu.read(graph.logits())?.context("logits are always kept")?, logprob: choices[0].logprob, time })
    }

    pub fn agrees_with(&self, reference: &Self) -> bool {
        let limit = TOLERANCE * reference.logits.iter().fold(0.0, |peak, logit| logit.abs().max(peak));
        let pairs = self.logits.iter().zip(&reference.logits).chain([(&self.logprob, &reference.logprob)]);
        pairs.into_iter().all(|(ours, theirs)| (ours - theirs).abs() <= limit)
    }
}

/// Norms, int8 linears and residuals, as in a transformer.
fn chain(width: usize, layers: usize) -> Graph {
    let mut g = Graph::default();
    let spread = (3.0 / width as f32).sqrt();
    let matrix = |g: &mut Graph, seed| g.weight("matrix", Tensor::random(width, width, -spread..spread, seed).convert(DType::Q8));
    let (table, gain) = (matrix(&mut g, 0), g.weight("gain", Tensor::random(1, width, 0.5..1.5, 0)));
    let mut x = g.embed(table, Lookup::Token);
    for layer in 0..layers {
        let weight = matrix(&mut g, layer as u64 + 1);
        let normed = g.rms_norm(x, gain, 1e-5);
        let update = g.linear(normed, weight, None);
        x = g.add(x, update);
    }
    let picked = g.select_rows(x);
    g.linear(picked, table, None);
    g
}
