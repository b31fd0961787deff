//! Hands out the pages of the KV cache. Sequences that start with the same tokens hold the same pages.
//!
//! Steps in flight may still use a page that is given up. They do so before any later step writes to it.

use super::prefixes::{Prefix, Prefixes};
use crate::graph::PAGE;
use std::{cmp::Reverse, collections::BinaryHeap, mem};

/// Idle pages are worth taking more memory for, up to this many or as many as were ever held at once.
const WORTH_KEEPING: usize = 8192 / PAGE;

#[derive(Default)]
pub struct Pages {
    count: usize,
    /// How many leases have each page. It ends at the highest page ever used, as the back end's memory does.
    holders: Vec<u32>,
    free: BinaryHeap<Reverse<u32>>,
    prefixes: Prefixes,
    most_held: usize,
    /// The sum of what the leases are owed.
    owed: usize,
}

/// The pages that one sequence has, and those that it is promised.
#[derive(Default)]
pub struct Lease {
    pub pages: Vec<u32>,
    owed: usize,
    /// How many of `pages` others can find, and the tokens in those. Nothing writes to them again.
    shared: usize,
    prefix: Option<Prefix>,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        Self { count, ..Self::default() }
    }

    pub fn held(&self) -> usize {
        self.holders.len() - self.free.len() - self.idle()
    }

    /// The pages that are kept only for their tokens.
    pub fn idle(&self) -> usize {
        self.prefixes.idle()
    }

    /// The most pages that it will use.
    pub fn limit(&self) -> usize {
        self.count
    }

    /// Pages that have been used stay. After a lower limit, every promise must be withdrawn.
    pub fn set_limit(&mut self, count: usize) {
        self.count = count.max(self.holders.len());
    }

    /// The pages that need memory if the leases take `more`.
    pub fn used_after(&self, more: usize) -> usize {
        (self.holders.len() + more.saturating_sub(self.free.len())).min(self.count)
    }

    /// Takes back what a lease was promised and does not have yet.
    pub fn withdraw(&mut self, lease: &mut Lease) {
        self.owed -= mem::take(&mut lease.owed);
    }

    /// Makes a lease promise at least `positions`. Returns false if the cache is too full for now.
    pub fn grow(&mut self, lease: &mut Lease, positions: usize) -> bool {
        let more = positions.div_ceil(PAGE).saturating_sub(lease.pages.len() + lease.owed);
        let fits = self.held() + self.owed + more <= self.count;
        if fits {
            (self.owed, lease.owed) = (self.owed + more, lease.owed + more);
        }
        fits
    }

    /// Takes pages until the lease covers `positions`, which it was promised.
    pub fn extend(&mut self, lease: &mut Lease, positions: usize) {
        while lease.pages.len() * PAGE < positions {
            let page = self.vacant();
            self.holders[page as usize] = 1;
            self.append(lease, page);
            self.most_held = self.most_held.max(self.held());
        }
    }

    /// Goes through the whole pages of `tokens`. The lease takes each that the cache has, in place of any copy of its
    /// own, and offers to others those that it has `fed`. Returns the positions that it then has in such pages.
    pub fn share(&mut self, lease: &mut Lease, salt: u64, tokens: &[u32], fed: usize) -> usize {
        for &tokens in &tokens.as_chunks().0[lease.shared..] {
            let key = (lease.prefix.unwrap_or(Prefix::Empty { salt }), tokens);
            let prefix = match self.prefixes.claim(&key) {
                Some((page, prefix)) => {
                    self.holders[page as usize] += 1;
                    match lease.pages.get_mut(lease.shared) {
                        Some(own) => self.let_go(mem::replace(own, page)),
                        None => self.append(lease, page),
                    }
                    prefix
                }
                None if (lease.shared + 1) * PAGE <= fed => self.prefixes.insert(key, lease.pages[lease.shared]),
                None => break,
            };
            (lease.prefix, lease.shared) = (Some(prefix), lease.shared + 1);
        }
        lease.shared * PAGE
    }

    /// Gives up a lease's promise, and its pages past `positions`, which must not be shared.
    pub fn shrink(&mut self, lease: &mut Lease, positions: usize) {
        self.withdraw(lease);
        // The last page goes first, since it is of no use without those before it.
        lease.pages.drain(positions.div_ceil(PAGE).min(lease.pages.len())..).rev().for_each(|page| self.let_go(page));
    }

    pub fn release(&mut self, lease: &mut Lease) {
        self.shrink(&mut mem::take(lease), 0);
    }

    /// No page that has been written so far will be found again.
    pub fn forget_tokens(&mut self) {
        self.free.extend(self.prefixes.clear().map(Reverse));
    }

    fn append(&mut self, lease: &mut Lease, page: u32) {
        let paid = lease.owed.min(1);
        (self.owed, lease.owed) = (self.owed - paid, lease.owed - paid);
        lease.pages.push(page);
    }

    fn let_go(&mut self, page: u32) {
        self.holders[page as usize] -= 1;
        if self.holders[page as usize] == 0 && !self.prefixes.keep(page) {
            self.free.push(Reverse(page));
        }
    }

    fn vacant(&mut self) -> u32 {
        if let Some(Reverse(page)) = self.free.pop() {
            return page;
        }
        if self.holders.len() == self.count || self.idle() > self.most_held.max(WORTH_KEEPING) {
            return self.prefixes.evict().expect("leases are never promised more pages than there are");
        }
        self.holders.push(0);
        self.holders.len() as u32 - 1
    }
}
