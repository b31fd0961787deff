//! What every back end offers for training.

use super::{Math, Stats, Timing, Value, Weight};
use crate::tensor::Tensor;
use anyhow::{Result, ensure};
use bytesize::ByteSize;
use std::{fmt, ops::Range};

/// A graph from [`super::Graph::differentiate`], loaded on a device with the optimizer's state for its trained weights.
///
/// The same calls give the same bits on the same device.
pub trait Learner: Send {
    /// The device's name.
    fn device(&self) -> &str;

    /// How many passes may be submitted before one must be collected.
    fn passes_in_flight(&self) -> usize;

    /// Starts a pass over a batch of at most [`TrainSettings::rows`] rows. It need not wait for the pass to finish.
    fn submit(&mut self, batch: &Batch, pass: Pass) -> Result<()>;

    /// Starts a [`Pass::Accumulate`], and calls `send` for each of [`super::Graph::gradient_groups`] once it is complete,
    /// with its weights' gradients one after another. The rest of the backward pass need not be done by then.
    fn submit_and_send(&mut self, batch: &Batch, send: &mut dyn FnMut(Vec<f32>)) -> Result<()>;

    /// Starts a [`Pass::Update`] that has no batch of its own, and so a loss of 0.
    fn submit_update(&mut self, update: UpdateSettings) -> Result<()>;

    /// Waits for the oldest pass that is not yet collected.
    fn collect(&mut self) -> Result<Outcome>;

    /// Each row's weighted cross-entropy in the latest pass.
    fn losses(&mut self) -> Result<Vec<f32>>;

    /// A way to generate text with the present weights that copies none of them. No pass may be in flight.
    fn predictor(&mut self) -> Result<Predictor<'_>>;

    /// One part of a trained weight's state as `[rows, cols]`, after all passes submitted so far.
    fn read_state(&mut self, weight: Weight, state: State) -> Result<Vec<f32>>;

    /// Replaces one part of a trained weight's state.
    fn write_state(&mut self, weight: Weight, state: State, values: &[f32]) -> Result<()>;

    /// A value of the latest pass as `[rows, width]`, or `None` if it was not kept.
    fn read(&mut self, value: Value) -> Result<Option<Vec<f32>>>;

    /// The counters since the graph was loaded.
    fn stats(&self) -> Stats;

    /// The kernel timings since the last call, if [`TrainSettings::profile`] is set.
    fn take_timings(&mut self) -> Vec<Timing>;
}

/// Gives the logits that follow a sequence of at most [`TrainSettings::longest`] ids.
pub type LogitsAfter<'a> = Box<dyn FnMut(&[u32]) -> Result<Vec<f32>> + 'a>;

/// How text is generated from a learner's weights.
pub enum Predictor<'a> {
    /// Every weight of the graph, in place in host memory, for an engine on the CPU. They must be dropped before the next pass.
    Weights(Vec<Tensor>),
    /// A forward pass over the whole sequence for each token, since training keeps no KV cache.
    Logits(LogitsAfter<'a>),
}

/// The settings with which a learner loads a graph.
#[derive(Clone, Copy, Debug)]
pub struct TrainSettings {
    /// The precision of activations. Weights, gradients and moments are always f32.
    pub math: Math,
    /// The most rows in a batch.
    pub rows: usize,
    /// The longest sequence in a batch.
    pub longest: usize,
    /// Bytes that the learner may use; by default, what the device has.
    pub memory: Option<u64>,
    /// Keep intermediate values for [`Learner::read`].
    pub keep_values: bool,
    /// Time every kernel.
    pub profile: bool,
}

/// The error of a learner that would not fit in memory. Nothing has been allocated yet, so trying a smaller batch is cheap.
#[derive(Clone, Copy, Debug, serde::Serialize, serde::Deserialize)]
pub struct TooLarge {
    /// Bytes needed by the whole learner, or by the one buffer that is past the device's binding limit.
    pub needed: u64,
    /// Bytes that the device allows.
    pub budget: u64,
}

impl fmt::Display for TooLarge {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let [needed, budget] = told_apart([self.needed, self.budget]);
        write!(f, "training needs {needed}, and the device allows {budget}")
    }
}

/// Formats two sizes: rounded, or exactly if rounding would make them look the same.
pub(super) fn told_apart(sizes: [u64; 2]) -> [String; 2] {
    let rounded = sizes.map(|bytes| ByteSize(bytes).to_string());
    if rounded[0] == rounded[1] { sizes.map(|bytes| format!("{bytes} bytes")) } else { rounded }
}

impl std::error::Error for TooLarge {}

/// Sequences packed one after another. Each starts at position 0 and attends only to itself.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// The input id of each row.
    pub tokens: Vec<u32>,
    /// The id that each row should predict.
    pub targets: Vec<u32>,
    /// Each row's weight in the loss: 0 for a masked row, and as a rule one over the step's trained tokens. It may be negative.
    pub weights: Vec<f32>,
    /// The length of each sequence. The lengths add up to the number of rows.
    pub lengths: Vec<usize>,
}

impl Batch {
    /// One sequence in which each of `ids` predicts the next, with a weight of 1.
    ///
    /// # Panics
    /// If there are no ids.
    pub fn predicting(ids: &[u32]) -> Self {
        let rows = ids.len() - 1;
        Self { tokens: ids[..rows].into(), targets: ids[1..].into(), weights: vec![1.0; rows], lengths: vec![rows] }
    }

    /// The rows of each sequence.
    pub fn sequences(&self) -> impl Iterator<Item = Range<usize>> + Clone {
        self.lengths.iter().scan(0, |end, length| Some(std::mem::replace(end, *end + length)..*end))
    }

    /// Checks the batch's ids and lengths, since kernels trust them as indices.
    pub fn check(&self, settings: &TrainSettings, vocab: usize) -> Result<()> {
        let rows = self.tokens.len();
        ensure!((1..=settings.rows).contains(&rows), "a batch has 1 to {} rows, not {rows}", settings.rows);
        ensure!(
            self.lengths.iter().all(|length| (1..=settings.longest).contains(length)),
            "a sequence has 1 to {} tokens",
            settings.longest
        );
        ensure!(
            [self.targets.len(), self.weights.len(), self.lengths.iter().sum()] == [rows; 3],
            "a batch's lists differ in length"
        );
        let largest = self.tokens.iter().chain(&self.targets).fold(0, |largest, &id| largest.max(id as usize));
        ensure!(largest < vocab, "token id {largest} is past the vocabulary of {vocab}");
        Ok(())
    }
}

/// What a learner does with a batch.
#[derive(Clone, Copy, Debug)]
pub enum Pass {
    /// Runs up to the loss, and leaves the gradients alone.
    Evaluate,
    /// Adds the batch's gradients to those so far.
    Accumulate,
    /// Accumulates, then clips the gradients, updates the weights and zeroes the gradients.
    ///
    /// If the gradients' norm is not finite, this update and all later ones leave the weights and moments as they are.
    Update(UpdateSettings),
}

/// The optimizer's settings for one step. AdamW is `m ← β₁m + (1−β₁)g`, `v ← β₂v + (1−β₂)g²`, `w ← w − lr·(m̂/(√v̂ + ε) + decay·w)`.
///
/// The matrices that [`super::Muon`] trains follow these settings too.
#[derive(Clone, Copy, Debug)]
pub struct UpdateSettings {
    /// The step's number, from 1.
    pub step: usize,
    /// This step's learning rate, after any schedule.
    pub lr: f32,
    /// The decay rate of the first moment, m.
    pub beta1: f32,
    /// The decay rate of the second moment, v.
    pub beta2: f32,
    /// The weight decay, which applies only where [`super::Graph::decays`] is true.
    pub weight_decay: f32,
    /// Gradients are multiplied by `min(1, clip / (norm + 1e-6))`. 0 is off.
    pub clip: f32,
}

impl UpdateSettings {
    /// The ε of the formula, as in PyTorch.
    pub const EPS: f32 = 1e-8;

    /// The bias corrections: the factors that turn m into m̂, and v into v̂.
    pub fn corrections(&self) -> [f32; 2] {
        [self.beta1, self.beta2].map(|beta| (1.0 / (1.0 - f64::from(beta).powf(self.step as f64))) as f32)
    }
}

/// What a finished pass measured.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Outcome {
    /// The weighted sum of the cross-entropy over this pass's rows, before any update.
    pub loss: f32,
    /// The norm of all gradients together, before clipping. It is 0 unless the pass was an update.
    pub grad_norm: f32,
}

/// The f32 tensors that a trained weight may have. [`super::Method::states`] says which.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum State {
    /// The values themselves.
    Weights,
    /// The gradient, summed over the passes since the last update.
    Gradient,
    /// AdamW's first moment, or Muon's momentum.
    Mean,
    /// AdamW's second moment.
    Variance,
}

impl State {
    /// The tensors of a weight that AdamW trains.
    pub const ALL: [Self; 4] = [Self::Weights, Self::Gradient, Self::Mean, Self::Variance];
}
