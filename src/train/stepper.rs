//! Runs optimizer steps on a learner, as micro-batches that fit its memory, with enough in flight to keep the device busy.

use super::{collectives, group::ProcessGroup};
use crate::{
    device::Device,
    graph::{Batch, Graph, Learner, Outcome, Pass, Recompute, State, TooLarge, TrainSettings},
    load::Options,
};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::{collections::VecDeque, iter};

/// How much of a batch one forward and backward pass takes. It changes the result only by rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MicroBatch {
    /// Sequences of the longest length that one pass has room for.
    pub batch: usize,
    /// Which activations the backward pass computes again. [`Recompute::Layers`] is gradient checkpointing.
    pub recompute: Recompute,
}

impl MicroBatch {
    /// The whole batch in one pass.
    pub fn whole(batch: usize) -> Self {
        Self { batch, recompute: Recompute::Cheap }
    }

    /// The choices from the fastest to the smallest. A smaller pass costs less time than computing each layer twice.
    pub fn choices(batch: usize) -> impl Iterator<Item = Self> {
        let halves = iter::successors(Some(batch), |&batch| (batch > 1).then(|| batch.div_ceil(2)));
        [Recompute::Cheap, Recompute::Layers]
            .into_iter()
            .flat_map(move |recompute| halves.clone().map(move |batch| Self { batch, recompute }))
    }
}

/// A learner with gradient accumulation over micro-batches and ranks.
pub struct Stepper {
    group: ProcessGroup,
    learner: Box<dyn Learner>,
    graph: Graph,
    micro_batch: MicroBatch,
    /// The most rows in a pass.
    rows: usize,
    /// An entry for each pass in flight. The last pass of a step has that step's count of tokens.
    in_flight: VecDeque<Option<usize>>,
    /// The loss of the oldest unfinished step, summed over its passes so far.
    loss: f64,
    finished: Vec<(Outcome, usize)>,
}

impl Stepper {
    /// Loads a model's `graph` for training on sequences of up to `seq` tokens, with the first of `choices` that fits on all ranks.
    pub fn new(
        group: &ProcessGroup,
        graph: &Graph,
        device: &Device,
        options: &Options,
        seq: usize,
        choices: impl IntoIterator<Item = MicroBatch>,
    ) -> Result<Self> {
        let trained = graph.trainable();
        if let Some(&quantized) = trained.iter().find(|&&weight| graph[weight].dtype().quant().is_some()) {
            let (name, dtype) = (&graph.weights()[quantized.0].name, graph[quantized].dtype());
            bail!(
                "`{name}` is {dtype}, and quantized weights cannot be trained; `Lora::rank = 16` trains an adapter on them, and `Options::weights = f32` widens them"
            );
        }
        let Options { math, memory, profile, .. } = *options;
        let mut too_large = None;
        for micro_batch in choices {
            let graph = graph.differentiate(&trained, micro_batch.recompute)?;
            let settings =
                TrainSettings { math, rows: micro_batch.batch * seq, longest: seq, memory, keep_values: false, profile };
            let learner = match device.learner(&graph, &settings) {
                Ok(learner) => Ok(learner),
                Err(error) => Err(error.downcast::<TooLarge>()?),
            };
            let refusals = group.all_gather(learner.as_ref().err().copied())?;
            too_large = refusals.into_iter().enumerate().find_map(|(rank, error)| Some((micro_batch.batch, rank, error?)));
            if let (Ok(learner), None) = (learner, too_large) {
                let (group, in_flight, finished) = (group.clone(), VecDeque::new(), Vec::new());
                return Ok(Self { group, learner, graph, micro_batch, rows: settings.rows, in_flight, loss: 0.0, finished });
            }
        }
        let (batch, rank, error) = too_large.context("there is no micro-batch to try")?;
        let place = if group.world_size() > 1 { format!(" on rank {rank}") } else { String::new() };
        let smaller = if trained.len() == graph.weights().len() {
            "train an adapter with `Lora::rank = 16`"
        } else {
            "add `Options::weights = q4`"
        };
        Err(error).context(format!(
            "a pass of {batch} × {seq} tokens does not fit{place}; lower `Job::seq`, {smaller}, or raise `Options::memory`"
        ))
    }

    /// The graph with its backward pass.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The micro-batch that was chosen.
    pub fn micro_batch(&self) -> MicroBatch {
        self.micro_batch
    }

    /// The learner, for its device's name and its counters.
    pub fn learner(&self) -> &dyn Learner {
        &*self.learner
    }

    /// The learner, to read and write the weights' state. Passes must go through [`Self::submit`].
    pub fn learner_mut(&mut self) -> &mut dyn Learner {
        &mut *self.learner
    }

    /// Puts back the weights that the run started from.
    pub(super) fn reset_weights(&mut self) -> Result<()> {
        for &weight in self.graph.trained() {
            self.learner.write_state(weight, State::Weights, &self.graph[weight].to_f32())?;
            self.graph[weight].release();
        }
        Ok(())
    }

    /// Gives every rank the weights and moments of rank 0.
    pub(super) fn broadcast_state(&mut self) -> Result<()> {
        collectives::broadcast_state(&self.group, &mut *self.learner, &self.graph)
    }

    /// Starts a step whose last pass is `pass`. The step's loss is the weighted mean over the rows of all `sequences`.
    pub fn submit(&mut self, sequences: impl Iterator<Item = Batch> + Clone, pass: Pass) -> Result<()> {
        let total = self.group.sum(sequences.clone().map(|sequence| f64::from(sequence.weights.iter().sum::<f32>())).sum())?;
        ensure!(total > 0.0, "a step has no token to train on");
        self.submit_sum(sequences, total as f32, pass)
    }

    /// Waits for every step, and then gives each sequence's log-probability: the weighted sum over its rows.
    pub(super) fn logprobs(&mut self, sequences: impl Iterator<Item = Batch>) -> Result<Vec<f64>> {
        self.wait()?;
        let mut logprobs = Vec::new();
        for batch in pack(sequences, self.rows, 1.0) {
            self.learner.submit(&batch, Pass::Evaluate)?;
            self.learner.collect()?;
            let losses = self.learner.losses()?;
            logprobs.extend(batch.sequences().map(|rows| -losses[rows].iter().copied().map(f64::from).sum::<f64>()));
        }
        Ok(logprobs)
    }

    /// As [`Self::submit`], with the weighted sum over the rows divided by `divisor`. A weight may be negative.
    pub(super) fn submit_sum(&mut self, sequences: impl Iterator<Item = Batch> + Clone, divisor: f32, pass: Pass) -> Result<()> {
        let tokens = sequences.clone().map(|sequence| sequence.tokens.len()).sum::<usize>();
        let tokens = self.group.all_gather(tokens)?.into_iter().sum();
        let mut batches = pack(sequences, self.rows, divisor);
        let mut last = batches.next();
        for next in batches {
            if let Some(batch) = last.replace(next) {
                self.learner.submit(&batch, if matches!(pass, Pass::Evaluate) { pass } else { Pass::Accumulate })?;
                self.started(None)?;
            }
        }
        match last {
            Some(batch) if self.group.world_size() == 1 => {
                self.learner.submit(&batch, pass).and_then(|()| self.started(Some(tokens)))
            }
            last => self.end_across_ranks(last.as_ref(), pass, tokens),
        }
    }

    /// Runs this rank's last batch, if it has any, and adds the other ranks' gradients and loss to its own.
    fn end_across_ranks(&mut self, batch: Option<&Batch>, pass: Pass, tokens: usize) -> Result<()> {
        match (pass, batch) {
            (Pass::Update(_), _) => collectives::all_reduce_gradients(&self.group, &mut *self.learner, &self.graph, batch)?,
            (_, Some(batch)) => self.learner.submit(batch, pass)?,
            (_, None) => {}
        }
        self.in_flight.extend(batch.map(|_| None));
        self.wait()?;
        self.loss = self.group.sum(self.loss)?;
        if let Pass::Update(update) = pass {
            return self.learner.submit_update(update).and_then(|()| self.started(Some(tokens)));
        }
        self.finish(0.0, tokens);
        Ok(())
    }

    /// Records a submitted pass, with the step's tokens if it is the step's last. Then waits until another pass may be submitted.
    fn started(&mut self, tokens: Option<usize>) -> Result<()> {
        self.in_flight.push_back(tokens);
        self.collect_down_to(self.learner.passes_in_flight() - 1)
    }

    /// Waits for every step that was submitted.
    pub fn wait(&mut self) -> Result<()> {
        self.collect_down_to(0)
    }

    /// The steps that have finished since the last call, each with its count of tokens.
    pub fn take_finished(&mut self) -> Vec<(Outcome, usize)> {
        std::mem::take(&mut self.finished)
    }

    fn collect_down_to(&mut self, passes: usize) -> Result<()> {
        while self.in_flight.len() > passes {
            let Outcome { loss, grad_norm } = self.learner.collect()?;
            self.loss += f64::from(loss);
            if let Some(tokens) = self.in_flight.pop_front().flatten() {
                self.finish(grad_norm, tokens);
            }
        }
        Ok(())
    }

    fn finish(&mut self, grad_norm: f32, tokens: usize) {
        self.finished.push((Outcome { loss: std::mem::take(&mut self.loss) as f32, grad_norm }, tokens));
    }
}

/// Packs sequences into batches of at most `rows` rows, and divides their loss weights by `total`.
fn pack(sequences: impl Iterator<Item = Batch>, rows: usize, total: f32) -> impl Iterator<Item = Batch> {
    let mut sequences = sequences.peekable();
    iter::from_fn(move || {
        let mut batch = sequences.next()?;
        while let Some(sequence) = sequences.next_if(|next| batch.tokens.len() + next.tokens.len() <= rows) {
            batch.tokens.extend(sequence.tokens);
            batch.targets.extend(sequence.targets);
            batch.weights.extend(sequence.weights);
            batch.lengths.extend(sequence.lengths);
        }
        batch.weights.iter_mut().for_each(|weight| *weight /= total);
        Some(batch)
    })
}
