//! The forward pass by itself, for callers that choose their own tokens or look inside the model.

use super::{Engine, RequestId, RequestState, Sequence, Task};
use crate::{
    generate::request::check_tokens,
    graph::{PAGE, Value},
};
use anyhow::{Context, Result, ensure};
use std::collections::HashSet;

/// Tokens for one sequence of [`Engine::forward`].
#[derive(Clone, Copy, Debug)]
pub struct Feed<'a> {
    /// Any number. A sequence that has not been fed is empty.
    pub sequence: usize,
    /// Where the first token goes: at the sequence's length to continue it, or earlier to drop what follows. A model
    /// with recurrent layers, or whose window has moved on, then computes the tokens before it again.
    pub position: usize,
    /// At least one, and they must end within the context.
    pub tokens: &'a [u32],
}

/// What follows a [`Feed`]'s last token.
#[derive(Clone, Debug, Default)]
pub struct Prediction {
    /// The id with the largest logit, the lowest on a tie.
    pub token: u32,
    /// `[vocab]`, with no penalty or temperature.
    pub logits: Vec<f32>,
}

impl Feed<'_> {
    fn end(&self) -> usize {
        self.position + self.tokens.len()
    }
}

impl Engine {
    /// Runs the feeds as one batch, and returns a prediction for each. Their sequences stay in the cache until
    /// [`Self::forget`].
    ///
    /// Feeds that are refused change nothing. If the model or the device fails, their sequences are forgotten.
    pub fn forward(&mut self, feeds: &[Feed]) -> Result<Vec<Prediction>> {
        self.check_feeds(feeds)?;
        // The pages that one sequence gives up may be those that another needs.
        feeds.iter().for_each(|feed| self.scheduler.rewind(feed.sequence, feed.position));
        let first = self.next_id;
        for feed in feeds {
            let task = Task::Extend { name: feed.sequence };
            let sequence = Sequence::new(RequestId(self.next_id), feed.tokens.to_vec(), task);
            self.start(sequence, RequestState { outputs_with_logits: 1, ..RequestState::ids(1) });
        }

        let mut predictions = vec![Prediction::default(); feeds.len()];
        let mut drain = || {
            while let Some(output) = self.next_output()? {
                let logits = output.logits.context("the back end kept no logits")?;
                predictions[(output.request.0 - first) as usize] = Prediction { token: output.token, logits };
            }
            anyhow::Ok(())
        };
        drain().inspect_err(|_| {
            (first..self.next_id).for_each(|id| self.cancel(RequestId(id)));
            feeds.iter().for_each(|feed| self.forget(feed.sequence));
        })?;
        Ok(predictions)
    }

    /// The tokens that the cache holds of one of [`Self::forward`]'s sequences.
    pub fn length(&self, sequence: usize) -> usize {
        self.scheduler.parked_length(sequence)
    }

    /// Empties one of [`Self::forward`]'s sequences, and frees its part of the cache.
    pub fn forget(&mut self, sequence: usize) {
        self.scheduler.rewind(sequence, 0);
    }

    /// Any op's result in the latest step, as `[rows, width]`. All but the logits need [`crate::Options::keep_values`].
    ///
    /// A [`Self::forward`] of at most [`Self::chunk`] tokens and [`crate::Options::batch`] feeds is one step, unless it is
    /// past position 8192. There is then a row for each token, feed after feed; from `select_rows` on, one for each feed.
    pub fn read(&mut self, value: Value) -> Result<Vec<f32>> {
        ensure!(value <= self.logits, "the graph has {} values, so none is number {}", self.logits.0 + 1, value.0);
        ensure!(self.next_id > 0, "nothing has run yet");
        self.backend.read(value)?.context("that value was not kept; load the model with `keep_values`")
    }

    fn check_feeds(&self, feeds: &[Feed]) -> Result<()> {
        ensure!(self.is_idle(), "requests are in progress; finish or cancel them first");
        self.check_output(&Task::Extend { name: 0 })?;
        let (mut seen, mut needed, mut room) = (HashSet::new(), 0, self.scheduler.free_slots());
        for feed @ &Feed { sequence, position, tokens } in feeds {
            let length = self.length(sequence);
            ensure!(seen.insert(sequence), "sequence {sequence} is fed twice in one batch");
            ensure!(position <= length, "sequence {sequence} has {length} tokens, so it cannot go on at position {position}");
            ensure!(!tokens.is_empty(), "sequence {sequence} is fed no tokens");
            check_tokens(tokens, feed.end(), self.context, self.vocab).with_context(|| format!("sequence {sequence}"))?;
            needed += feed.end().next_multiple_of(PAGE);
            room += length.next_multiple_of(PAGE);
        }
        let (new, free) = (feeds.iter().filter(|feed| self.length(feed.sequence) == 0).count(), self.scheduler.free_sequences());
        ensure!(new <= free, "these feeds start {new} sequences, and the cache has room for {free} more; forget some");
        ensure!(needed <= room, "these sequences need {needed} tokens of the cache, which has room for {room}");
        Ok(())
    }
}
