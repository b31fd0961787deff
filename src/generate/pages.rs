//! Hands out the pages of the KV cache.

use crate::graph::PAGE;
use std::{cmp::Reverse, collections::BinaryHeap};

pub struct Pages {
    /// Lowest first, since a back end takes memory up to the highest page in use.
    free: BinaryHeap<Reverse<u32>>,
    /// Free pages that no lease counts on.
    unpromised: usize,
}

/// The pages that one sequence has, and those that it is promised.
#[derive(Default)]
pub struct Lease {
    pub pages: Vec<u32>,
    promised: usize,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        Self { free: (0..count as u32).map(Reverse).collect(), unpromised: count }
    }

    pub fn free(&self) -> usize {
        self.free.len()
    }

    /// Makes a lease promise `positions`, and frees its pages past them. There must be pages for any growth.
    pub fn resize(&mut self, lease: &mut Lease, positions: usize) {
        let promised = positions.div_ceil(PAGE);
        self.unpromised = self.unpromised + lease.promised - promised;
        self.free.extend(lease.pages.drain(promised.min(lease.pages.len())..).map(Reverse));
        lease.promised = promised;
    }

    /// Makes a lease promise at least `positions`. Returns false if the cache is too full for now.
    pub fn grow(&mut self, lease: &mut Lease, positions: usize) -> bool {
        let more = positions.div_ceil(PAGE).saturating_sub(lease.promised);
        let Some(left) = self.unpromised.checked_sub(more) else { return false };
        (self.unpromised, lease.promised) = (left, lease.promised + more);
        true
    }

    /// Takes pages until the lease covers `positions`.
    pub fn extend(&mut self, lease: &mut Lease, positions: usize) {
        while lease.pages.len() * PAGE < positions {
            lease.pages.push(self.free.pop().expect("leases never promise more pages than there are").0);
        }
    }

    /// Steps in flight may still write to these pages. They do so before any later step reads them.
    pub fn release(&mut self, lease: Lease) {
        self.unpromised += lease.promised;
        self.free.extend(lease.pages.into_iter().map(Reverse));
    }
}
