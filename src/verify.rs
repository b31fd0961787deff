//! Runs a graph on a GPU and on the CPU side by side, and finds the first op on which they differ.

use crate::{
    cpu::Cpu,
    graph::{Backend, Choice, Graph, Math, PAGE, Pick, Rule, Settings, Step, Token, Value},
};
use anyhow::{Result, ensure};
use std::fmt;

/// Rows in a step. Every value of one is kept on both sides.
const CHUNK_ROWS: usize = 256;
/// The last tokens go one at a time, through the kernels that decode.
const DECODED: usize = 2;

/// What [`verify`] found. An error is a row's largest difference over its largest magnitude.
#[derive(Clone, Debug)]
pub struct Report {
    /// Values compared.
    pub compared: usize,
    /// Infinite if either side had a value that is not finite.
    pub max_error: f32,
    pub tolerance: f32,
    pub first_difference: Option<Difference>,
}

/// An op whose results are further apart than the tolerance.
#[derive(Clone, Debug)]
pub struct Difference {
    pub op: &'static str,
    pub layer: Option<usize>,
    /// The ops before it that the GPU runs with it, and whose results it does not keep.
    pub fused: Vec<&'static str>,
    /// Rows in the step.
    pub rows: usize,
    pub error: f32,
}

/// What the GPU must be loaded with, to verify `tokens` tokens.
pub fn settings(math: Math, tokens: usize) -> Settings {
    Settings { keep_values: true, ..Settings::new(math, CHUNK_ROWS.min(tokens), 1, tokens) }
}

/// Prefills and then decodes `ids` on `gpu`, which has `graph` loaded with `settings`.
///
/// The CPU uses exact math, and carries on from each of the GPU's results. So an error is that op's own, and does not
/// pile up over the layers.
pub fn verify(gpu: &mut dyn Backend, graph: &Graph, settings: &Settings, ids: &[u32]) -> Result<Report> {
    let capacity = gpu.capacity();
    ensure!(!ids.is_empty(), "there are no tokens to verify");
    ensure!(ids.len() <= capacity.pages * PAGE, "{} tokens do not fit on {}", ids.len(), gpu.device());
    let mut cpu = Cpu::new(graph, &Settings { math: Math::Exact, keep_values: false, memory: None, ..*settings })?;
    let tolerance = if settings.math == Math::Exact { 1e-3 } else { 5e-2 };
    let mut report = Report { compared: 0, max_error: 0.0, tolerance, first_difference: None };

    let (prefill, decode) = ids.split_at(ids.len().saturating_sub(DECODED));
    let pages: Vec<_> = (0..capacity.pages as u32).collect();
    let (mut position, mut ours, mut theirs) = (0, Vec::new(), Vec::new());
    for chunk in prefill.chunks(capacity.rows).chain(decode.chunks(1)) {
        let mut step = Step::default();
        step.push(chunk.iter().map(|&id| Token::Id(id)), position, &pages);
        step.picks.push(Pick { row: chunk.len() - 1, rule: Rule::GREEDY });
        position += chunk.len();

        gpu.submit(&step)?;
        gpu.collect(&mut theirs)?;
        let mut fused = Vec::new();
        cpu.run_with(&step, &mut |value: Value, expected| {
            let node = &graph[value];
            let Some(found) = gpu.read(value)? else {
                fused.push(node.op.name());
                return Ok(());
            };
            let error = largest_error(&found, expected, node.width);
            report.note(Difference {
                op: node.op.name(),
                layer: node.layer,
                fused: std::mem::take(&mut fused),
                rows: chunk.len(),
                error,
            });
            expected.copy_from_slice(&found);
            Ok(())
        })?;
        cpu.collect(&mut ours)?;
        let probability = |choices: &[Choice]| [choices[0].logprob.exp()];
        let error =
            if ours[0].token == theirs[0].token { largest_error(&probability(&theirs), &probability(&ours), 1) } else { 1.0 };
        report.note(Difference { op: "sample", layer: None, fused, rows: chunk.len(), error });
        if report.first_difference.is_some() {
            break;
        }
    }
    Ok(report)
}

impl Report {
    fn note(&mut self, difference: Difference) {
        self.compared += 1;
        self.max_error = self.max_error.max(difference.error);
        if difference.error > self.tolerance {
            self.first_difference.get_or_insert(difference);
        }
    }
}

/// Over rows of `width`. A comparison with NaN is false, so values that are not finite are looked for first.
pub(crate) fn largest_error(found: &[f32], expected: &[f32], width: usize) -> f32 {
    if found.len() != expected.len() || !found.iter().chain(expected).all(|value| value.is_finite()) {
        return f32::INFINITY;
    }
    let row_error = |(found, expected): (&[f32], &[f32])| {
        let peak = expected.iter().fold(f32::MIN_POSITIVE, |peak, value| value.abs().max(peak));
        found.iter().zip(expected).fold(0.0, |error, (found, expected)| (found - expected).abs().max(error)) / peak
    };
    found.chunks(width).zip(expected.chunks(width)).map(row_error).fold(0.0, f32::max)
}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.op)?;
        if let Some(layer) = self.layer {
            write!(f, " in layer {layer}")?;
        }
        if !self.fused.is_empty() {
            write!(f, " (fused with {})", self.fused.join(", "))?;
        }
        match self.error {
            f32::INFINITY => write!(f, " is not finite")?,
            error => write!(f, " differs by {error:.1e}")?,
        }
        write!(f, ", in a step of {} row{}", self.rows, if self.rows == 1 { "" } else { "s" })
    }
}
