//! What the scheduler may do to save work or waiting.

use super::drafts::LONGEST_DRAFT;

/// The most sequences in a step that has drafts. With more, a row costs nearly as much as a step saves.
pub const MOST_DRAFTING: usize = 4;

/// The parts of [`crate::Options`] with the same names.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub batch: usize,
    pub reuse_prefixes: bool,
    pub speculate: bool,
    pub responsive: bool,
}

impl Policy {
    /// The picks that a step needs for this.
    pub fn picks(&self) -> usize {
        self.batch.max(if self.speculate { self.batch.min(MOST_DRAFTING) * (1 + LONGEST_DRAFT) } else { 0 })
    }
}
