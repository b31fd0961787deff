//! Runs steps on a learner: in passes that fit its memory, and with enough in flight that it never waits.

use super::{Team, exchange};
use crate::{
    Device, Options,
    graph::{Batch, Graph, Learner, Lesson, Outcome, Pass, Recompute, TooLarge},
};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::{collections::VecDeque, iter};

/// How a step is fitted into memory. It changes the result only by rounding.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Split {
    /// Sequences of the longest length that one pass has room for.
    pub batch: usize,
    /// [`Recompute::Layers`] only if nothing else fits.
    pub recompute: Recompute,
}

impl Split {
    /// The batch in one pass.
    pub fn whole(batch: usize) -> Self {
        Self { batch, recompute: Recompute::Cheap }
    }

    /// From the fastest to the smallest. A smaller pass costs less time than computing each layer twice.
    pub fn choices(batch: usize) -> impl Iterator<Item = Self> {
        let halves = iter::successors(Some(batch), |&batch| (batch > 1).then(|| batch.div_ceil(2)));
        [Recompute::Cheap, Recompute::Layers]
            .into_iter()
            .flat_map(move |recompute| halves.clone().map(move |batch| Self { batch, recompute }))
    }
}

/// A learner that takes whole steps.
pub struct Stepper {
    team: Team,
    learner: Box<dyn Learner>,
    graph: Graph,
    split: Split,
    /// The most rows in a pass.
    rows: usize,
    /// For each pass in flight, the tokens of the step that it ends.
    flying: VecDeque<Option<usize>>,
    /// Of the oldest step's passes so far.
    loss: f64,
    finished: Vec<(Outcome, usize)>,
}

impl Stepper {
    /// Loads a model's `graph` with the first of `splits` that fits, to train its trainable weights on sequences of up to `seq` tokens.
    pub fn new(
        graph: &Graph,
        device: &Device,
        options: &Options,
        seq: usize,
        splits: impl IntoIterator<Item = Split>,
    ) -> Result<Self> {
        Self::in_team(&Team::alone(), graph, device, options, seq, splits)
    }

    /// The same on each rank of a team, with the first split that fits on all of them.
    pub(super) fn in_team(
        team: &Team,
        graph: &Graph,
        device: &Device,
        options: &Options,
        seq: usize,
        splits: impl IntoIterator<Item = Split>,
    ) -> Result<Self> {
        let trained = graph.trainable();
        if let Some(&quantized) = trained.iter().find(|&&weight| graph[weight].dtype().quant().is_some()) {
            let (name, dtype) = (&graph.weights()[quantized.0].name, graph[quantized].dtype());
            bail!(
                "`{name}` is {dtype}, and quantized weights cannot be trained; --lora 16 trains an adapter on them, and --weights f32 widens them"
            );
        }
        let Options { math, memory, profile, .. } = *options;
        let mut too_large = None;
        for split in splits {
            let graph = graph.differentiate(&trained, split.recompute)?;
            let lesson = Lesson { math, rows: split.batch * seq, longest: seq, memory, keep_values: false, profile };
            let learner = match device.learner(&graph, &lesson) {
                Ok(learner) => Ok(learner),
                Err(error) => Err(error.downcast::<TooLarge>()?),
            };
            let refusals = team.gather(learner.as_ref().err().copied())?;
            too_large = refusals.into_iter().enumerate().find_map(|(rank, error)| Some((split.batch, rank, error?)));
            if let (Ok(learner), None) = (learner, too_large) {
                let (team, flying, finished) = (team.clone(), VecDeque::new(), Vec::new());
                return Ok(Self { team, learner, graph, split, rows: lesson.rows, flying, loss: 0.0, finished });
            }
        }
        let (batch, rank, error) = too_large.context("there is no split to try")?;
        let place = if team.size() > 1 { format!(" on rank {rank}") } else { String::new() };
        let smaller = if trained.len() == graph.weights().len() { "train an adapter with --lora 16" } else { "add --weights q4" };
        Err(error)
            .context(format!("a pass of {batch} × {seq} tokens does not fit{place}; lower --seq, {smaller}, or raise --memory"))
    }

    /// The graph with its backward pass.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    /// The first of those offered that fits.
    pub fn split(&self) -> Split {
        self.split
    }

    /// For its device and its counters.
    pub fn learner(&self) -> &dyn Learner {
        &*self.learner
    }

    /// For the weights' state. Passes must go through [`Self::submit`].
    pub fn learner_mut(&mut self) -> &mut dyn Learner {
        &mut *self.learner
    }

    /// Gives every rank the weights and moments of rank 0.
    pub(super) fn follow_state(&mut self) -> Result<()> {
        exchange::follow_state(&self.team, &mut *self.learner, &self.graph)
    }

    /// Starts a step that ends in `pass`. Its loss is the mean over all `sequences`, by the weights of their rows.
    pub fn submit(&mut self, sequences: impl Iterator<Item = Batch> + Clone, pass: Pass) -> Result<()> {
        let (mut tokens, mut total) = (0, 0.0);
        for Batch { weights, .. } in sequences.clone() {
            (tokens, total) = (tokens + weights.len(), total + f64::from(weights.iter().sum::<f32>()));
        }
        let (tokens, total) = (self.team.gather(tokens)?.into_iter().sum(), self.team.total(total)?);
        ensure!(total > 0.0, "a step has no token to train on");

        let mut batches = pack(sequences, self.rows, total as f32);
        let mut last = batches.next();
        for next in batches {
            if let Some(batch) = last.replace(next) {
                self.learner.submit(&batch, if matches!(pass, Pass::Evaluate) { pass } else { Pass::Accumulate })?;
                self.started(None)?;
            }
        }
        match last {
            Some(batch) if self.team.size() == 1 => self.learner.submit(&batch, pass).and_then(|()| self.started(Some(tokens))),
            last => self.end_together(last.as_ref(), pass, tokens),
        }
    }

    /// Runs this rank's last batch, if it has any, and adds the other ranks' gradients and loss to its own.
    fn end_together(&mut self, batch: Option<&Batch>, pass: Pass, tokens: usize) -> Result<()> {
        match (pass, batch) {
            (Pass::Update(_), _) => exchange::sum_gradients(&self.team, &mut *self.learner, &self.graph, batch)?,
            (_, Some(batch)) => self.learner.submit(batch, pass)?,
            (_, None) => {}
        }
        self.flying.extend(batch.map(|_| None));
        self.wait()?;
        self.loss = self.team.total(self.loss)?;
        if let Pass::Update(update) = pass {
            return self.learner.submit_update(update).and_then(|()| self.started(Some(tokens)));
        }
        self.finish(0.0, tokens);
        Ok(())
    }

    /// Notes a pass, with the tokens of the step if it ends one, and leaves room for the next.
    fn started(&mut self, tokens: Option<usize>) -> Result<()> {
        self.flying.push_back(tokens);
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
        while self.flying.len() > passes {
            let Outcome { loss, grad_norm } = self.learner.collect()?;
            self.loss += f64::from(loss);
            if let Some(tokens) = self.flying.pop_front().flatten() {
                self.finish(grad_norm, tokens);
            }
        }
        Ok(())
    }

    fn finish(&mut self, grad_norm: f32, tokens: usize) {
        self.finished.push((Outcome { loss: std::mem::take(&mut self.loss) as f32, grad_norm }, tokens));
    }
}

/// Batches of at most `rows` rows, with their weights divided by `total`.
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
