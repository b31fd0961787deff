//! The pages of the layers with a sliding window. A sequence holds only those that it can still see.

use super::{Checkpoints, MIN_CACHED_PAGES, Prefix};
use crate::{
    generate::{allocator::Allocator, policy::CACHED_CHECKPOINTS},
    graph::{PAGE, pages_for_window},
};
use std::ops::Range;

pub struct WindowPages {
    /// A page is cached by the prefix that ends with it.
    pub blocks: Allocator<Prefix>,
    /// The longest window in positions, or 0 if no layer has one.
    window: usize,
}

#[derive(Default)]
pub struct WindowTable {
    /// A page for each 16 positions from 0 on. Those before `start` have been given back, and nothing reads them.
    pub pages: Vec<u32>,
    start: usize,
    pub reserved: usize,
}

impl WindowPages {
    pub fn new(window: usize, limit: usize) -> Self {
        Self { blocks: Allocator::new(limit, (CACHED_CHECKPOINTS * pages_for_window(window)).min(MIN_CACHED_PAGES)), window }
    }

    pub fn is_used(&self) -> bool {
        self.window > 0
    }

    /// A long prompt reserves only what keeps it going. Its chunks also take whatever is available.
    pub fn reserve(&mut self, table: &mut WindowTable, length: usize) -> bool {
        let end = length.div_ceil(PAGE).min(table.start + pages_for_window(self.window));
        !self.is_used() || self.blocks.reserve(&mut table.reserved, end.saturating_sub(table.pages.len()))
    }

    /// The most tokens that `table` can grow to now.
    pub fn longest(&self, table: &WindowTable) -> usize {
        if self.is_used() { (table.pages.len() + table.reserved + self.blocks.available()) * PAGE } else { usize::MAX }
    }

    pub fn allocate(&mut self, table: &mut WindowTable, length: usize) {
        while self.is_used() && table.pages.len() * PAGE < length {
            table.pages.push(self.blocks.take(&mut table.reserved));
        }
    }

    /// Whether `table` still has all that the token at `position` sees.
    pub fn reaches(&self, table: &WindowTable, position: usize) -> bool {
        self.seen_from(position).start >= table.start
    }

    /// Whether the cache has all that the token after `prefixes` sees.
    pub fn has(&self, prefixes: &[Prefix]) -> bool {
        prefixes[self.seen_from(prefixes.len() * PAGE)].iter().all(|prefix| self.blocks.find(prefix).is_some())
    }

    /// Replaces the table's pages with those that [`Self::has`] found.
    pub fn resume(&mut self, table: &mut WindowTable, prefixes: &[Prefix]) {
        if !self.is_used() {
            return;
        }
        self.truncate(table, 0);
        table.start = self.seen_from(prefixes.len() * PAGE).start;
        table.pages.resize(table.start, 0);
        for prefix in &prefixes[table.start..] {
            let (page, _) = self.blocks.find(prefix).expect("the cache has it");
            self.blocks.share(page, &mut table.reserved);
            table.pages.push(page);
        }
    }

    /// Caches the page that ends `prefixes`.
    pub fn cache(&mut self, table: &WindowTable, prefixes: &[Prefix]) {
        let index = prefixes.len() - 1;
        if (table.start..table.pages.len()).contains(&index) {
            self.blocks.insert(prefixes[index], table.pages[index]);
        }
    }

    /// Gives back the pages that no token from `position` on sees. Only those that a checkpoint needs stay cached.
    pub fn slide(&mut self, table: &mut WindowTable, position: usize, checkpoints: Checkpoints) {
        while table.start < self.seen_from(position).start.min(table.pages.len()) {
            let page = std::mem::take(&mut table.pages[table.start]);
            if !self.blocks.is_shared(page) && !checkpoints.iter().any(|at| self.seen_from(at).contains(&table.start)) {
                self.blocks.forget(page);
            }
            self.blocks.retire(page);
            table.start += 1;
        }
    }

    pub fn truncate(&mut self, table: &mut WindowTable, length: usize) {
        let end = length.div_ceil(PAGE).min(table.pages.len());
        table.pages[end.max(table.start)..].iter().rev().for_each(|&page| self.blocks.retire(page));
        table.pages.truncate(end);
        table.start = table.start.min(end);
    }

    /// The indices of the full pages before `position` that its token sees.
    fn seen_from(&self, position: usize) -> Range<usize> {
        (position + 1).saturating_sub(self.window.max(1)) / PAGE..position / PAGE
    }
}
