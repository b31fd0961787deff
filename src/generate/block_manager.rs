//! Allocates the pages of the KV cache, which vLLM calls blocks. Sequences that start with the same tokens share pages.
//!
//! A page may be freed while steps in flight still read it. Steps run in order, so they finish before it is rewritten.

use super::prefix_cache::{Prefix, PrefixCache};
use crate::graph::PAGE;
use std::{cmp::Reverse, collections::BinaryHeap, mem};

/// The cache grows rather than evict a cached page, until it has more cached pages than both this and `peak_held`.
const MIN_CACHED_PAGES: usize = 8192 / PAGE;

#[derive(Default)]
pub struct BlockManager {
    /// The most pages that may be used.
    limit: usize,
    /// How many block tables list each page. It ends at the highest page ever used, as the back end's memory does.
    ref_counts: Vec<u32>,
    /// Low numbers are reused first, so that the back end's memory grows as little as it can.
    free: BinaryHeap<Reverse<u32>>,
    prefix_cache: PrefixCache,
    peak_held: usize,
    /// The sum of the block tables' reservations.
    reserved: usize,
}

/// The pages of one sequence, in the order of its positions.
#[derive(Default)]
pub struct BlockTable {
    pub pages: Vec<u32>,
    /// How many more pages the sequence is sure to get.
    reserved: usize,
    /// How many leading pages are in the prefix cache. Nothing writes to those again.
    shared: usize,
    /// Identifies the tokens of the shared pages.
    prefix: Option<Prefix>,
}

impl BlockManager {
    pub fn new(limit: usize) -> Self {
        Self { limit, ..Self::default() }
    }

    /// The number of pages that some block table lists.
    pub fn held(&self) -> usize {
        self.ref_counts.len() - self.free.len() - self.cached()
    }

    /// The number of pages that only the prefix cache keeps.
    pub fn cached(&self) -> usize {
        self.prefix_cache.evictable()
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The limit never falls below the pages used so far. A caller that lowers it must cancel every reservation.
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit.max(self.ref_counts.len());
    }

    /// The most pages that need device memory after `more` pages are allocated.
    pub fn used_after(&self, more: usize) -> usize {
        (self.ref_counts.len() + more.saturating_sub(self.free.len())).min(self.limit)
    }

    /// Reserves pages so that `table` can grow to `length` tokens. Returns false if the cache is too full for now.
    pub fn reserve(&mut self, table: &mut BlockTable, length: usize) -> bool {
        let more = length.div_ceil(PAGE).saturating_sub(table.pages.len() + table.reserved);
        let fits = self.held() + self.reserved + more <= self.limit;
        if fits {
            self.reserved += more;
            table.reserved += more;
        }
        fits
    }

    pub fn cancel_reservation(&mut self, table: &mut BlockTable) {
        self.reserved -= mem::take(&mut table.reserved);
    }

    /// Appends pages until `table` covers `length` tokens. They must have been reserved.
    pub fn allocate(&mut self, table: &mut BlockTable, length: usize) {
        while table.pages.len() * PAGE < length {
            let page = self.take_page();
            self.ref_counts[page as usize] = 1;
            self.append(table, page);
            self.peak_held = self.peak_held.max(self.held());
        }
    }

    /// Looks up each full page of `tokens` in the prefix cache. On a hit, `table` uses the cached page and frees any copy
    /// of its own. On a miss, its own page enters the cache, if the `computed` tokens fill it.
    ///
    /// Returns the number of tokens in the table's shared pages.
    pub fn share_prefix(&mut self, table: &mut BlockTable, salt: u64, tokens: &[u32], computed: usize) -> usize {
        for &tokens in &tokens.as_chunks().0[table.shared..] {
            let key = (table.prefix.unwrap_or(Prefix::Empty { salt }), tokens);
            let prefix = match self.prefix_cache.claim(&key) {
                Some((page, prefix)) => {
                    self.ref_counts[page as usize] += 1;
                    match table.pages.get_mut(table.shared) {
                        Some(own) => self.release_page(mem::replace(own, page)),
                        None => self.append(table, page),
                    }
                    prefix
                }
                None if (table.shared + 1) * PAGE <= computed => self.prefix_cache.insert(key, table.pages[table.shared]),
                None => break,
            };
            (table.prefix, table.shared) = (Some(prefix), table.shared + 1);
        }
        table.shared * PAGE
    }

    /// Cancels the table's reservation and frees its pages past `length` tokens, which must not be shared pages.
    pub fn truncate(&mut self, table: &mut BlockTable, length: usize) {
        self.cancel_reservation(table);
        // The last page is released first, and so evicted first: it is of no use without the pages before it.
        table.pages.drain(length.div_ceil(PAGE).min(table.pages.len())..).rev().for_each(|page| self.release_page(page));
    }

    pub fn deallocate(&mut self, table: &mut BlockTable) {
        self.truncate(&mut mem::take(table), 0);
    }

    pub fn reset_prefix_cache(&mut self) {
        self.free.extend(self.prefix_cache.clear().map(Reverse));
    }

    fn append(&mut self, table: &mut BlockTable, page: u32) {
        // A hit in the prefix cache may come before any reservation.
        if table.reserved > 0 {
            self.reserved -= 1;
            table.reserved -= 1;
        }
        table.pages.push(page);
    }

    fn release_page(&mut self, page: u32) {
        self.ref_counts[page as usize] -= 1;
        if self.ref_counts[page as usize] == 0 && !self.prefix_cache.mark_evictable(page) {
            self.free.push(Reverse(page));
        }
    }

    /// Returns a free page, an evicted page, or one that was never used.
    fn take_page(&mut self) -> u32 {
        if let Some(Reverse(page)) = self.free.pop() {
            return page;
        }
        if self.ref_counts.len() == self.limit || self.cached() > self.peak_held.max(MIN_CACHED_PAGES) {
            return self.prefix_cache.evict().expect("no more pages are reserved than there are");
        }
        self.ref_counts.push(0);
        self.ref_counts.len() as u32 - 1
    }
}
