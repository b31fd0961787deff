//! The scheduler's settings.

use super::prompt_lookup::MAX_DRAFT_TOKENS;
use crate::graph::{Graph, Math, PAGE, Settings, pages_for_window};

/// A step with more sequences than this has no drafts: an extra row would cost nearly as much as the step that it saves.
pub const MAX_DRAFTING_SEQUENCES: usize = 4;

/// How many states, or windows of pages, the cache grows to keep for later prompts. A turn of a chat leaves two.
pub const CACHED_CHECKPOINTS: usize = 8;

/// The most texts that are embedded in one step. Sentences are short, so it takes many to fill one.
pub const EMBEDDING_BATCH: usize = 256;

/// Each field is the one of `Options` with the same name.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    pub batch: usize,
    pub reuse_prefixes: bool,
    pub speculate: bool,
    pub responsive: bool,
}

impl Policy {
    /// What a back end needs to run a full batch of sequences of `context` tokens, in steps of up to `rows`.
    pub fn settings(&self, graph: &Graph, math: Math, rows: usize, context: usize) -> Settings {
        let slots = context.next_multiple_of(PAGE) * self.batch;
        // Each sequence may leave a checkpoint, or need a snapshot while it checks a draft.
        let states = 2 * self.batch + if self.reuse_prefixes { CACHED_CHECKPOINTS } else { 0 };
        let window_slots = (pages_for_window(graph.window()).saturating_mul(states * PAGE).saturating_add(rows)).min(slots);
        Settings { window_slots, states, ..Settings::new(math, rows.min(slots), self.picks(), slots) }
    }

    /// The most rows of one step that need logits: one for each sequence, and one for each draft token.
    pub fn picks(&self) -> usize {
        self.batch.max(if self.speculate { self.batch.min(MAX_DRAFTING_SEQUENCES) * (1 + MAX_DRAFT_TOKENS) } else { 0 })
    }
}
