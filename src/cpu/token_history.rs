//! The tokens of the sequences in the cache, which [`Token::Picked`] and the penalties need.

use super::buffer::Buffer;
use crate::graph::{Choice, Span, Step, Token};
use anyhow::{Context, Result};

/// For each KV slot: the input token, and the picked token plus one, or 0 if the row had no pick.
pub struct TokenHistory(Buffer);

impl TokenHistory {
    pub const SLOT_BYTES: usize = size_of::<[u32; 2]>();

    pub fn new(slots: usize) -> Result<Self> {
        Ok(Self(Buffer::new(slots * Self::SLOT_BYTES)?))
    }

    /// Records the step's input tokens, and replaces `ids` with the token of each row.
    pub fn record_inputs(&mut self, step: &Step, ids: &mut Vec<u32>) -> Result<()> {
        let slots = self.0.get_mut::<[u32; 2]>();
        ids.clear();
        for span in &step.spans {
            for (row, position) in span.positions() {
                let id = match step.tokens[row] {
                    Token::Id(id) => id,
                    Token::Picked => (position.checked_sub(1))
                        .and_then(|before| slots[step.slot(span, before)][1].checked_sub(1))
                        .with_context(|| format!("no token was picked for position {position}"))?,
                };
                slots[step.slot(span, position)] = [id, 0];
                ids.push(id);
            }
        }
        Ok(())
    }

    pub fn record_choices(&mut self, step: &Step, choices: &[Choice]) {
        for (pick, choice) in step.picks.iter().zip(choices) {
            let (span, position) = locate(step, pick.row);
            self.0.get_mut::<[u32; 2]>()[step.slot(span, position)][1] = choice.token + 1;
        }
    }

    /// The sequence's tokens up to and including the row's.
    pub fn tokens(&self, step: &Step, row: usize) -> impl Iterator<Item = u32> + Clone {
        let (span, position) = locate(step, row);
        (0..=position).map(move |position| self.0.get::<[u32; 2]>()[step.slot(span, position)][0])
    }
}

/// A row's span and position.
pub fn locate(step: &Step, row: usize) -> (&Span, usize) {
    let span = &step.spans[step.spans.partition_point(|span| span.rows.end <= row)];
    (span, span.position + row - span.rows.start)
}
