//! Runs a graph on a GPU and on the CPU side by side, and finds the first op on which they differ.

mod checker;
mod probe;
pub(crate) mod recurrent;

pub(crate) use checker::{Checker, Open, Unusable, blame};
pub(crate) use probe::{Probe, Subject, matrix, rms_norm};

use crate::{
    cpu::{Cpu, CpuLearner},
    graph::{
        Backend, Batch, CacheType, Choice, ExpertOp, Graph, Learner, Math, Op, PAGE, Pass, Pick, Rule, Settings, State, Step,
        Term, Token, TrainSettings, UpdateSettings, Value,
    },
};
use anyhow::{Result, ensure};
use std::{
    collections::{HashMap, HashSet},
    fmt,
};

/// Rows in a step. Every value of one is kept on both sides.
const CHUNK_ROWS: usize = 256;
/// The last tokens go one at a time, through the kernels that decode.
const DECODED: usize = 2;
/// Rounding activations moves a product's results by up to 0.2%, and a kernel that is 1% off must fail.
pub(crate) const FAST_TOLERANCE: f32 = 5e-3;
/// Rounding moves the attention of stories260K, which has large scores, by 2%.
const MAX_ATTENTION_TOLERANCE: f32 = 5e-2;
const EXACT_TOLERANCE: f32 = 1e-3;
/// The fewest channels of a row whose own largest value gives the scale of its errors.
const MIN_ROW: usize = 8;
/// The most that rounding to f16 changes a number, as a share of it.
const F16_ROUNDING: f32 = 1.0 / 2048.0;
/// Rounding to 8 bits moves a number this many times as far, at most, as a share of the largest in its head.
const Q8_COARSENESS: f32 = 8.0;

/// What [`verify`] found. An error is a row's largest difference over its largest magnitude.
#[derive(Clone, Debug)]
pub struct Report {
    /// Values compared.
    pub compared: usize,
    /// Infinite if either side had a value that is not finite.
    pub max_error: f32,
    /// The largest error that counts as agreement: 1e-3 with exact math, else 5e-3. With fast math, attention gets more where
    /// its scores are large.
    pub tolerance: f32,
    /// `None` if the GPU passed.
    pub first_difference: Option<Difference>,
}

/// An op whose results are further apart than the tolerance.
#[derive(Clone, Debug)]
pub struct Difference {
    /// As [`Op::name`] gives it, or `sample`, `loss`, `clip` or `update`.
    pub op: &'static str,
    /// Counted from 0. The embedding and the head have none.
    pub layer: Option<usize>,
    /// The weight whose gradient or update it is.
    pub weight: Option<String>,
    /// The ops before it that the GPU runs with it, and whose results it does not keep.
    pub fused: Vec<&'static str>,
    /// Rows in the step.
    pub rows: usize,
    /// In the units of [`Report`].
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
    let (prefill, decode) = ids.split_at(ids.len().saturating_sub(DECODED));
    let chunks = prefill.chunks(capacity.rows).chain(decode.chunks(1));
    verify_steps(gpu, graph, settings, &sequence(chunks, Rule::GREEDY))
}

/// One sequence as a step for each of its `chunks`, whose last row picks a token by `rule`.
fn sequence<'a>(chunks: impl Iterator<Item = &'a [u32]>, rule: Rule) -> Vec<Step> {
    let mut position = 0;
    let step = |chunk: &[u32]| {
        let (mut step, end) = (Step::default(), position + chunk.len());
        step.push(chunk.iter().map(|&id| Token::Id(id)), position, &Vec::from_iter(0..end.div_ceil(PAGE) as u32));
        step.picks.push(Pick { row: chunk.len() - 1, rule });
        position = end;
        step
    };
    chunks.map(step).collect()
}

/// As [`verify`], for any steps.
pub(crate) fn verify_steps(gpu: &mut dyn Backend, graph: &Graph, settings: &Settings, steps: &[Step]) -> Result<Report> {
    let mut cpu = Cpu::new(graph, &Settings { math: Math::Exact, cache: None, keep_values: false, memory: None, ..*settings })?;
    let (mut follower, mut ours, mut theirs) =
        (Follower { cache: settings.cache_type(), ..Follower::new(graph, settings.math) }, Vec::new(), Vec::new());
    for step in steps {
        let rows = step.tokens.len();
        gpu.submit(step)?;
        gpu.collect(&mut theirs)?;
        cpu.run_with(step, &mut |value: Value, expected| {
            follower.follow(value, gpu.read(value)?, expected, graph[value].width, rows);
            Ok(())
        })?;
        cpu.collect(&mut ours)?;
        let error = |(ours, theirs): (&Choice, &Choice)| {
            if ours.token == theirs.token { largest_error(&[theirs.logprob.exp()], &[ours.logprob.exp()], 1) } else { 1.0 }
        };
        let error = ours.iter().zip(&theirs).map(error).fold(0.0, f32::max);
        let Follower { report, fused, .. } = &mut follower;
        report.note(Difference { op: "sample", layer: None, weight: None, fused: std::mem::take(fused), rows, error });
        if report.first_difference.is_some() {
            break;
        }
    }
    Ok(follower.report)
}

/// Runs one pass over `batch` on `gpu`, which has just loaded `graph` from [`Graph::differentiate`] and keeps its values.
///
/// As in [`verify`], the CPU carries on from each of the GPU's results. The loss and each weight's gradient come next, and
/// an update last, which changes the GPU's weights.
pub fn verify_backward(gpu: &mut dyn Learner, graph: &Graph, train_settings: &TrainSettings, batch: &Batch) -> Result<Report> {
    let mut cpu =
        CpuLearner::new(graph, &TrainSettings { math: Math::Exact, keep_values: false, memory: None, ..*train_settings })?;
    let (mut follower, rows) = (Follower::new(graph, train_settings.math), batch.tokens.len());
    gpu.submit(batch, Pass::Accumulate)?;
    let loss = gpu.collect()?.loss;

    let mut exact_attention = HashMap::new();
    cpu.run_with(batch, Pass::Accumulate, &mut |value: Value, expected| {
        if let Op::Attention { .. } = graph[value].op {
            exact_attention.insert(value, expected.to_vec());
        }
        // Some rows of a gradient are zero but for rounding, so the scale is the whole value's.
        if graph[value].width > 0 {
            follower.follow(value, gpu.read(value)?, expected, expected.len(), rows);
        }
        // `dp − delta` cancels only if both come from one softmax, so the CPU's delta comes from its own result.
        if let Op::HeadDots { a: dy, b: y } = graph[value].op
            && let (Some(dy), Some(y)) = (gpu.read(dy)?, exact_attention.remove(&y))
        {
            let size = y.len() / expected.len();
            for ((delta, dy), y) in expected.iter_mut().zip(dy.chunks(size)).zip(y.chunks(size)) {
                *delta = dy.iter().zip(y).map(|(dy, y)| dy * y).sum();
            }
        }
        Ok(())
    })?;
    let Follower { mut report, peaks, .. } = follower;
    let error = largest_error(&[loss], &[cpu.collect()?.loss], 1);
    report.note(Difference { op: "loss", layer: None, weight: None, fused: Vec::new(), rows, error });

    let mut seen = HashSet::new();
    for node in graph.nodes() {
        let (Op::Accumulate { weight, .. } | Op::CrossEntropy { head: weight, .. }) = node.op else { continue };
        if !graph.trained().contains(&weight) || !seen.insert(weight) {
            continue;
        }
        let (mut found, mut expected) = (gpu.read_state(weight, State::Gradient)?, cpu.read_state(weight, State::Gradient)?);
        cpu.write_state(weight, State::Gradient, &found)?;
        if let Op::Accumulate { term: Term::Sum { dy }, .. } = node.op {
            // The terms for a key's bias cancel to zero, so the largest of them counts towards the scale.
            [&mut found, &mut expected].into_iter().for_each(|values| values.push(peaks[&dy]));
        }
        let (weight, error) = (Some(graph.weights()[weight.0].name.clone()), largest_error(&found, &expected, expected.len()));
        report.note(Difference { op: node.op.name(), layer: node.layer, weight, fused: Vec::new(), rows, error });
    }
    if report.first_difference.is_some() {
        return Ok(report);
    }
    Ok(report.and(verify_update(gpu, &mut cpu, graph, train_settings.math, batch)?))
}

/// Compares one update from the same gradients, and then a forward pass, which on a GPU may read a copy of the weights.
fn verify_update(gpu: &mut dyn Learner, cpu: &mut CpuLearner, graph: &Graph, math: Math, batch: &Batch) -> Result<Report> {
    let update = UpdateSettings { step: 1, lr: 1e-3, beta1: 0.9, beta2: 0.99, weight_decay: 0.1, clip: 1.0 };
    let (mut follower, rows) = (Follower::new(graph, math), batch.tokens.len());
    let difference = |op, weight, error| Difference { op, layer: None, weight, fused: Vec::new(), rows, error };
    gpu.submit_update(update)?;
    cpu.submit_update(update)?;
    follower.report.note(difference("clip", None, largest_error(&[gpu.collect()?.grad_norm], &[cpu.collect()?.grad_norm], 1)));
    for &weight in graph.trained() {
        let before = graph[weight].to_f32();
        // A large weight rounds its change, so a thousandth of the largest counts towards the scale.
        let change =
            |after: Vec<f32>| Vec::from_iter(after.iter().zip(&before).map(|(new, old)| new - old).chain([1e-3 * peak(&before)]));
        let (found, expected) =
            (change(gpu.read_state(weight, State::Weights)?), change(cpu.read_state(weight, State::Weights)?));
        let name = graph.weights()[weight.0].name.clone();
        follower.report.note(difference("update", Some(name), largest_error(&found, &expected, expected.len())));
    }

    gpu.submit(batch, Pass::Evaluate)?;
    gpu.collect()?;
    cpu.run_with(batch, Pass::Evaluate, &mut |value: Value, expected| {
        if !matches!(graph[value].op, Op::CrossEntropy { .. }) {
            follower.follow(value, gpu.read(value)?, expected, expected.len(), rows);
        }
        Ok(())
    })?;
    Ok(follower.report)
}

impl Report {
    fn new(math: Math) -> Self {
        Self {
            compared: 0,
            max_error: 0.0,
            tolerance: if math == Math::Exact { EXACT_TOLERANCE } else { FAST_TOLERANCE },
            first_difference: None,
        }
    }

    /// The first difference, as an error.
    pub(crate) fn agreement(self) -> Result<()> {
        self.first_difference.map_or(Ok(()), |difference| Err(difference.into()))
    }

    /// This report, and then a later one.
    pub fn and(self, later: Self) -> Self {
        Self {
            compared: self.compared + later.compared,
            max_error: self.max_error.max(later.max_error),
            tolerance: self.tolerance,
            first_difference: self.first_difference.or(later.first_difference),
        }
    }

    fn note(&mut self, difference: Difference) {
        self.note_within(self.tolerance, difference);
    }

    fn note_within(&mut self, tolerance: f32, difference: Difference) {
        self.compared += 1;
        self.max_error = self.max_error.max(difference.error);
        if difference.error > tolerance {
            self.first_difference.get_or_insert(difference);
        }
    }
}

/// Keeps the CPU on the GPU's results, and reports how far apart they were.
struct Follower<'a> {
    graph: &'a Graph,
    math: Math,
    cache: CacheType,
    report: Report,
    /// The ops since the last result that the GPU kept.
    fused: Vec<&'static str>,
    /// The largest magnitude that each value has had.
    peaks: HashMap<Value, f32>,
}

impl<'a> Follower<'a> {
    fn new(graph: &'a Graph, math: Math) -> Self {
        Self { graph, math, cache: CacheType::F32, report: Report::new(math), fused: Vec::new(), peaks: HashMap::new() }
    }

    /// Compares an op's results in runs of `width`, and puts the GPU's in place of the CPU's.
    fn follow(&mut self, value: Value, found: Option<Vec<f32>>, expected: &mut [f32], width: usize, rows: usize) {
        let (node, largest) = (&self.graph[value], self.peaks.entry(value).or_default());
        *largest = largest.max(peak(expected));
        let Some(found) = found else { return self.fused.push(node.op.name()) };
        // All of a narrow row, such as a gate with one entry, may cancel to near zero, so its scale is the value's peak.
        let error = match width {
            ..MIN_ROW => {
                largest_error(&[&found[..], &[*largest]].concat(), &[expected, &[*largest][..]].concat(), found.len() + 1)
            }
            _ => largest_error(&found, expected, width),
        };
        let fused = std::mem::take(&mut self.fused);
        let difference = Difference { op: node.op.name(), layer: node.layer, weight: None, fused, rows, error };
        self.report.note_within(self.tolerance(value), difference);
        expected.copy_from_slice(&found);
    }

    /// The softmax turns a score's absolute error into a relative one, and trained models have large scores: rounding
    /// SmolLM2's queries and keys to f16 moves its attention by up to 0.6%.
    fn tolerance(&self, value: Value) -> f32 {
        match self.graph[value].op {
            Op::Attention { q, k, spec, .. } | Op::AttentionGrad { qkv: [q, k, _], spec, .. }
                if self.math == Math::Fast || self.cache != CacheType::F32 =>
            {
                let largest_term = self.peaks[&q] * self.peaks[&k] * spec.scale.abs();
                let coarseness = if self.graph.cache_type(value, self.cache) == CacheType::Q8 { Q8_COARSENESS } else { 1.0 };
                coarseness * (F16_ROUNDING * largest_term).clamp(FAST_TOLERANCE, MAX_ATTENTION_TOLERANCE)
            }
            // The CPU has the GPU's scores, so even in a near tie both must choose the same experts.
            Op::Experts(ExpertOp::Choose { .. }) => 0.0,
            // A GPU runs RoPE's gradient in the same kernel as attention's.
            Op::Rope { x, .. } if matches!(self.graph[x].op, Op::AttentionGrad { .. }) => self.tolerance(x),
            _ => self.report.tolerance,
        }
    }
}

/// Over rows of `width`. A comparison with NaN is false, so values that are not finite are looked for first.
pub(crate) fn largest_error(found: &[f32], expected: &[f32], width: usize) -> f32 {
    if found.len() != expected.len() || !found.iter().chain(expected).all(|value| value.is_finite()) {
        return f32::INFINITY;
    }
    let row_error = |(found, expected): (&[f32], &[f32])| {
        found.iter().zip(expected).fold(0.0, |error, (found, expected)| (found - expected).abs().max(error)) / peak(expected)
    };
    found.chunks(width).zip(expected.chunks(width)).map(row_error).fold(0.0, f32::max)
}

fn peak(values: &[f32]) -> f32 {
    values.iter().fold(f32::MIN_POSITIVE, |peak, value| value.abs().max(peak))
}

impl std::error::Error for Difference {}

impl fmt::Display for Difference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}", self.op)?;
        if let Some(weight) = &self.weight {
            write!(f, " for `{weight}`")?;
        }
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
