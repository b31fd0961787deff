//! Runs steps on a learner: in passes that fit its memory, and with enough in flight that it never waits.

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
            match device.learner(&graph, &lesson) {
                Ok(learner) => {
                    return Ok(Self {
                        learner,
                        graph,
                        split,
                        rows: lesson.rows,
                        flying: VecDeque::new(),
                        loss: 0.0,
                        finished: Vec::new(),
                    });
                }
                Err(error) => too_large = Some((split.batch, error.downcast::<TooLarge>()?)),
            }
        }
        let (batch, error) = too_large.context("there is no split to try")?;
        Err(error).context(format!("a pass of {batch} × {seq} tokens does not fit; lower --seq, or raise --memory"))
    }

    /// The graph with its backward pass.
    pub fn graph(&self) -> &Graph {
        &self.graph
    }

    pub fn split(&self) -> Split {
        self.split
    }

    pub fn learner(&self) -> &dyn Learner {
        &*self.learner
    }

    pub fn learner_mut(&mut self) -> &mut dyn Learner {
        &mut *self.learner
    }

    /// Starts a step that ends in `pass`. Its loss is the mean over all `sequences`, by the weights of their rows.
    pub fn submit(&mut self, sequences: impl Iterator<Item = Batch> + Clone, pass: Pass) -> Result<()> {
        let (mut tokens, mut total) = (0, 0.0);
        for Batch { weights, .. } in sequences.clone() {
            (tokens, total) = (tokens + weights.len(), total + f64::from(weights.iter().sum::<f32>()));
        }
        ensure!(total > 0.0, "a step has no token to train on");

        let mut sequences = sequences.peekable();
        while sequences.peek().is_some() {
            let mut batch = Batch::default();
            let fits =
                |batch: &Batch, next: &Batch| batch.tokens.is_empty() || batch.tokens.len() + next.tokens.len() <= self.rows;
            while let Some(sequence) = sequences.next_if(|next| fits(&batch, next)) {
                batch.tokens.extend(sequence.tokens);
                batch.targets.extend(sequence.targets);
                batch.weights.extend(sequence.weights.iter().map(|weight| weight / total as f32));
                batch.lengths.extend(sequence.lengths);
            }
            let last = sequences.peek().is_none();
            self.learner.submit(&batch, if last || matches!(pass, Pass::Evaluate) { pass } else { Pass::Accumulate })?;
            self.flying.push_back(last.then_some(tokens));
            self.collect_down_to(self.learner.passes_in_flight() - 1)?;
        }
        Ok(())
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
                self.finished.push((Outcome { loss: std::mem::take(&mut self.loss) as f32, grad_norm }, tokens));
            }
        }
        Ok(())
    }
}
