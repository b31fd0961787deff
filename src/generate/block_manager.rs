//! Gives each sequence its memory on the back end: pages of the KV cache, which vLLM calls blocks, and for a model that
//! has them, window pages and a recurrent state. Sequences that start with the same tokens share all three.

mod state;
mod window;

use super::allocator::Allocator;
use crate::graph::{Capacity, PAGE, Pool, StateSlots};
use state::{SequenceState, States};
use std::mem;
use window::{WindowPages, WindowTable};

/// The cache grows to keep at least this many pages that nobody holds.
const MIN_CACHED_PAGES: usize = 8192 / PAGE;

/// Only sequences with the same salt share pages.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct Salt {
    /// The request's `cache_salt`.
    pub user: u64,
    /// Whether the sequence is past `Capacity::short_context`, so that its keys are rotated otherwise.
    pub is_long: bool,
}

/// Identifies the tokens of some full pages, from position 0 on. Unlike a hash, it cannot collide. No number is used twice,
/// so whatever followed an evicted page cannot be found after that page is rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Prefix {
    /// Each salt starts a tree of pages that no other salt can reach.
    Empty { salt: Salt },
    /// The serial number of the last page's entry in the cache.
    Pages(u64),
}

pub struct BlockManager {
    /// A page is cached by the prefix before it and its own tokens.
    pages: Allocator<(Prefix, [u32; PAGE])>,
    window: WindowPages,
    states: States,
}

/// The memory of one sequence.
#[derive(Default)]
pub struct BlockTable {
    /// In the order of the sequence's positions.
    pub pages: Vec<u32>,
    /// How many more pages the sequence is sure to get.
    reserved: usize,
    /// The prefix that ends with each of the leading pages that are in the cache. Nothing writes to those again.
    prefixes: Vec<Prefix>,
    checkpoints: Checkpoints,
    window: WindowTable,
    state: SequenceState,
}

/// The positions, all at the ends of pages, from which later prompts are likely to go on. The window pages before each and
/// the state at each stay cached.
#[derive(Clone, Copy, Default)]
struct Checkpoints {
    /// Where this sequence went on from the cache.
    resumed: usize,
    /// Where its prompt parts from an earlier one, such as after a system prompt.
    branch: usize,
    /// Near the end of its prompt.
    prompt: usize,
}

impl Checkpoints {
    fn iter(self) -> impl Iterator<Item = usize> {
        [self.resumed, self.branch, self.prompt].into_iter()
    }
}

impl BlockTable {
    /// The block table of the sliding layers. It is empty if the model has none.
    pub fn window_pages(&self) -> &[u32] {
        &self.window.pages
    }

    /// Asks for a checkpoint at the last end of a page up to `position`.
    pub fn set_prompt_checkpoint(&mut self, position: usize) {
        self.checkpoints.prompt = position / PAGE * PAGE;
    }
}

impl BlockManager {
    pub fn new(capacity: Capacity) -> Self {
        Self {
            pages: Allocator::new(capacity.pages, MIN_CACHED_PAGES),
            window: WindowPages::new(capacity.window, capacity.window_pages),
            states: States::new(capacity.states),
        }
    }

    /// The pages that sequences hold, those that only the cache keeps, and the most that may be used.
    pub fn page_counts(&self) -> [usize; 3] {
        [self.pages.held(), self.pages.cached(), self.pages.limit()]
    }

    /// Whether a sequence can go on only from some positions, since its pages are not all that it needs.
    pub fn needs_checkpoints(&self) -> bool {
        self.window.is_used() || self.states.is_used()
    }

    /// A caller that lowers a limit must cancel every reservation.
    pub fn set_limit(&mut self, pool: Pool, limit: usize) {
        match pool {
            Pool::Pages => self.pages.set_limit(limit),
            Pool::WindowPages => self.window.blocks.set_limit(limit),
            Pool::States => self.states.blocks.set_limit(limit),
        }
    }

    /// The most blocks of a pool that need device memory after `more` are allocated.
    pub fn used_after(&self, pool: Pool, more: usize) -> usize {
        match pool {
            Pool::Pages => self.pages.used_after(more),
            Pool::WindowPages => self.window.blocks.used_after(more),
            Pool::States => self.states.blocks.used_after(more),
        }
    }

    /// Reserves what `table` needs to grow to `length` tokens. Returns false if the cache is too full for now.
    pub fn reserve(&mut self, table: &mut BlockTable, length: usize) -> bool {
        self.pages.reserve(&mut table.reserved, length.div_ceil(PAGE).saturating_sub(table.pages.len()))
            && self.window.reserve(&mut table.window, length)
            && self.states.reserve(&mut table.state)
    }

    pub fn cancel_reservation(&mut self, table: &mut BlockTable) {
        self.pages.cancel(&mut table.reserved);
        self.cancel_short_reservation(table);
    }

    /// Cancels the reservation of window pages and of a state, which [`Self::skip_cached`] could otherwise take away.
    pub fn cancel_short_reservation(&mut self, table: &mut BlockTable) {
        self.window.blocks.cancel(&mut table.window.reserved);
        self.states.blocks.cancel(&mut table.state.reserved);
    }

    /// Where a span that starts at `position` must end at the latest: with the window pages that are left, or at a
    /// checkpoint, since a state is stored only at the end of a span.
    pub fn span_limit(&self, table: &BlockTable, position: usize) -> usize {
        let checkpoints = table.checkpoints.iter().filter(|&checkpoint| self.states.is_used() && checkpoint > position);
        checkpoints.fold(self.window.longest(&table.window), usize::min)
    }

    /// Whether a span could be [undone](Self::rewind), as one with a draft may have to be.
    pub fn can_snapshot(&self, table: &BlockTable) -> bool {
        !self.states.is_used() || self.states.has_spare(&table.state)
    }

    /// Allocates a span from `start` to `end`, which must have been reserved and be within [`Self::span_limit`]. With
    /// `snapshot`, the state at `start` is kept if there is room.
    pub fn allocate(&mut self, table: &mut BlockTable, start: usize, end: usize, snapshot: bool) -> StateSlots {
        while table.pages.len() * PAGE < end {
            table.pages.push(self.pages.take(&mut table.reserved));
        }
        self.window.allocate(&mut table.window, end);
        let snapshot = snapshot || table.checkpoints.iter().any(|checkpoint| checkpoint == start);
        self.states.advance(&mut table.state, start, end, snapshot)
    }

    /// Moves `table` ahead over as many pages of `tokens` as the cache has, and returns how many tokens are then computed.
    pub fn skip_cached(&mut self, table: &mut BlockTable, salt: Salt, tokens: &[u32], computed: usize) -> usize {
        let (shared, mut found) = (table.prefixes.len(), Vec::new());
        for &tokens in tokens.as_chunks().0.iter().skip(shared) {
            let Some((page, serial)) = self.pages.find(&(last_prefix(table, salt), tokens)) else { break };
            table.prefixes.push(Prefix::Pages(serial));
            found.push(page);
        }
        let matched = table.prefixes.len();
        let mut ends = (computed / PAGE + 1..=matched).rev();
        let end = ends.find(|&end| self.states.has(&table.prefixes[..end]) && self.window.has(&table.prefixes[..end]));
        if matched > end.unwrap_or(computed / PAGE) {
            table.checkpoints.branch = matched * PAGE;
        }
        table.prefixes.truncate(end.unwrap_or(shared));
        let Some(end) = end else { return computed };
        (shared..end).zip(found).for_each(|(index, page)| self.share_page(table, index, page));
        self.window.resume(&mut table.window, &table.prefixes);
        self.states.resume(&mut table.state, &table.prefixes);
        table.checkpoints.resumed = end * PAGE;
        end * PAGE
    }

    /// Adds the full pages of `tokens`, which are computed for good, to the cache. Where that has a page already, `table`
    /// uses it and frees its own copy.
    pub fn cache(&mut self, table: &mut BlockTable, salt: Salt, tokens: &[u32]) {
        for (index, &tokens) in tokens.as_chunks().0.iter().enumerate().skip(table.prefixes.len()) {
            let key = (last_prefix(table, salt), tokens);
            self.pages.insert(key, table.pages[index]);
            let (page, serial) = self.pages.find(&key).expect("it was there, or has just been added");
            if page != table.pages[index] {
                self.share_page(table, index, page);
            }
            table.prefixes.push(Prefix::Pages(serial));
            self.window.cache(&table.window, &table.prefixes);
        }
    }

    /// Gives up the window pages and the snapshots that only a rewind to before `position` would need.
    pub fn release_before(&mut self, table: &mut BlockTable, position: usize) {
        self.window.slide(&mut table.window, position / PAGE * PAGE, table.checkpoints);
        self.states.release_before(&mut table.state, position, &table.prefixes, table.checkpoints);
    }

    /// Goes back to `length` tokens, or as little further as it must, and returns the length.
    ///
    /// A cached page is never written again, so a rewind into one starts from nothing, and finds its prefix in the cache.
    pub fn rewind(&mut self, table: &mut BlockTable, length: usize) -> usize {
        self.cancel_reservation(table);
        let length = self.states.rewind(&mut table.state, length);
        if length == 0 || length < table.prefixes.len() * PAGE || !self.window.reaches(&table.window, length) {
            self.deallocate(table);
            return 0;
        }
        self.truncate(table, length);
        length
    }

    pub fn deallocate(&mut self, table: &mut BlockTable) {
        let mut table = mem::take(table);
        self.cancel_reservation(&mut table);
        self.states.release(&mut table.state, &table.prefixes, table.checkpoints);
        self.truncate(&mut table, 0);
    }

    /// Lets other sequences have the blocks that were given up. Within a step, two spans must not use one block.
    pub fn release_retired(&mut self) {
        self.pages.release_retired();
        self.window.blocks.release_retired();
        self.states.blocks.release_retired();
    }

    pub fn reset_prefix_cache(&mut self) {
        self.pages.forget_all();
        self.window.blocks.forget_all();
        self.states.blocks.forget_all();
    }

    fn share_page(&mut self, table: &mut BlockTable, index: usize, page: u32) {
        if let Some(own) = table.pages.get_mut(index) {
            self.pages.share(page, &mut 0);
            self.pages.retire(mem::replace(own, page));
        } else {
            self.pages.share(page, &mut table.reserved);
            table.pages.push(page);
        }
    }

    fn truncate(&mut self, table: &mut BlockTable, length: usize) {
        // The last page is released first, and so evicted first: it is of no use without the pages before it.
        table.pages.drain(length.div_ceil(PAGE).min(table.pages.len())..).rev().for_each(|page| self.pages.retire(page));
        self.window.truncate(&mut table.window, length);
    }
}

fn last_prefix(table: &BlockTable, salt: Salt) -> Prefix {
    table.prefixes.last().copied().unwrap_or(Prefix::Empty { salt })
}
