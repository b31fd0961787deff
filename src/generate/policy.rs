//! The scheduler's settings.

use super::prompt_lookup::MAX_DRAFT_TOKENS;

/// A step with more sequences than this has no drafts: an extra row would cost nearly as much as the step that it saves.
pub const MAX_DRAFTING_SEQUENCES: usize = 4;

/// Each field is the one of `Options` with the same name.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub batch: usize,
    pub reuse_prefixes: bool,
    pub speculate: bool,
    pub responsive: bool,
}

impl Policy {
    /// The most rows of one step that need logits: one for each sequence, and one for each draft token.
    pub fn picks(&self) -> usize {
        self.batch.max(if self.speculate { self.batch.min(MAX_DRAFTING_SEQUENCES) * (1 + MAX_DRAFT_TOKENS) } else { 0 })
    }
}
