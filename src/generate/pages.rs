//! Hands out the pages of the KV cache.

use crate::graph::PAGE;
use std::{cmp::Reverse, collections::BinaryHeap};

pub struct Pages {
    /// Lowest first, since a back end takes memory up to the highest page in use.
    free: BinaryHeap<Reverse<u32>>,
    /// Free pages that no lease counts on.
    unpromised: usize,
}

/// A promise of enough pages for one sequence, so that it never has to stop half way.
#[derive(Default)]
pub struct Lease {
    pub pages: Vec<u32>,
    promised: usize,
}

impl Pages {
    pub fn new(count: usize) -> Self {
        Self { free: (0..count as u32).map(Reverse).collect(), unpromised: count }
    }

    /// `None` if the cache is too full for now.
    pub fn lease(&mut self, positions: usize) -> Option<Lease> {
        let promised = positions.div_ceil(PAGE);
        self.unpromised = self.unpromised.checked_sub(promised)?;
        Some(Lease { pages: Vec::with_capacity(promised), promised })
    }

    /// Makes a lease promise `positions`, and frees its pages past them. There must be pages for any growth.
    pub fn resize(&mut self, lease: &mut Lease, positions: usize) {
        let promised = positions.div_ceil(PAGE);
        self.unpromised = self.unpromised + lease.promised - promised;
        self.free.extend(lease.pages.drain(promised.min(lease.pages.len())..).map(Reverse));
        lease.promised = promised;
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
