//! Hands out the numbered blocks of one pool: pages or states. A block is shared by count. One that has a key stays
//! cached when nobody holds it, and the least recently used is evicted first.
//!
//! A block may be freed while steps in flight still read it. Steps run in order, so they finish before it is rewritten.

use std::{
    cmp::Reverse,
    collections::{BTreeMap, BinaryHeap, HashMap},
    hash::Hash,
    mem,
};

pub struct Allocator<K> {
    /// The most blocks that may be used.
    limit: usize,
    /// The pool grows rather than evict, until it has more cached blocks than both this and `peak_held`.
    min_cached: usize,
    peak_held: usize,
    /// The blocks that are promised to sequences.
    reserved: usize,
    /// It ends at the highest block ever used, as the back end's memory does.
    ref_counts: Vec<u32>,
    /// Low numbers are reused first, so that the back end's memory grows as little as it can.
    free: BinaryHeap<Reverse<u32>>,
    /// Blocks that the step in the making may still use, and that are released when it is complete.
    retired: Vec<u32>,
    by_key: HashMap<K, u32>,
    entries: HashMap<u32, Entry<K>>,
    /// The cached blocks that nobody holds, the least recently used first.
    evictable: BTreeMap<u64, u32>,
    clock: u64,
}

struct Entry<K> {
    key: K,
    /// No other entry has ever had this number.
    serial: u64,
    /// The block's key in `evictable`, if it is there.
    last_used: u64,
}

impl<K: Copy + Eq + Hash> Allocator<K> {
    pub fn new(limit: usize, min_cached: usize) -> Self {
        let (ref_counts, free, retired, by_key, entries, evictable) = Default::default();
        Self { limit, min_cached, peak_held: 0, reserved: 0, ref_counts, free, retired, by_key, entries, evictable, clock: 0 }
    }

    /// The number of blocks that some sequence holds.
    pub fn held(&self) -> usize {
        self.ref_counts.len() - self.free.len() - self.cached()
    }

    /// The number of blocks that only the cache keeps.
    pub fn cached(&self) -> usize {
        self.evictable.len()
    }

    /// The number of blocks that are neither held nor reserved.
    pub fn available(&self) -> usize {
        self.limit.saturating_sub(self.held() + self.reserved)
    }

    pub fn limit(&self) -> usize {
        self.limit
    }

    /// The limit never falls below the blocks used so far. A caller that lowers it must cancel every reservation.
    pub fn set_limit(&mut self, limit: usize) {
        self.limit = limit.max(self.ref_counts.len());
    }

    /// The most blocks that need device memory after `more` are taken.
    pub fn used_after(&self, more: usize) -> usize {
        (self.ref_counts.len() + more.saturating_sub(self.free.len())).min(self.limit)
    }

    /// Raises one sequence's `reservation` to `wanted` blocks. Returns false if the pool is too full for now.
    pub fn reserve(&mut self, reservation: &mut usize, wanted: usize) -> bool {
        let more = wanted.saturating_sub(*reservation);
        let fits = self.held() + self.reserved + more <= self.limit;
        if fits {
            self.reserved += more;
            *reservation += more;
        }
        fits
    }

    pub fn cancel(&mut self, reservation: &mut usize) {
        self.reserved -= mem::take(reservation);
    }

    /// Takes a free block, an evicted block, or one that was never used. It must be reserved or available.
    pub fn take(&mut self, reservation: &mut usize) -> u32 {
        let block = if let Some(Reverse(block)) = self.free.pop() {
            block
        } else if self.ref_counts.len() == self.limit || self.cached() > self.peak_held.max(self.min_cached) {
            let (_, &block) = self.evictable.first_key_value().expect("no more blocks are reserved than there are");
            self.remove_entry(block);
            block
        } else {
            self.ref_counts.push(0);
            self.ref_counts.len() as u32 - 1
        };
        self.share(block, reservation);
        self.peak_held = self.peak_held.max(self.held());
        block
    }

    /// Adds a holder to a block, in place of one block of the `reservation` if there is any.
    pub fn share(&mut self, block: u32, reservation: &mut usize) {
        if let Some(entry) = self.entries.get(&block) {
            self.evictable.remove(&entry.last_used);
        }
        self.ref_counts[block as usize] += 1;
        self.reserved -= (*reservation).min(1);
        *reservation -= (*reservation).min(1);
    }

    pub fn is_shared(&self, block: u32) -> bool {
        self.ref_counts[block as usize] > 1
    }

    /// Gives up one hold on a block, from the next [`Self::release_retired`] on.
    pub fn retire(&mut self, block: u32) {
        self.retired.push(block);
    }

    pub fn release_retired(&mut self) {
        for block in self.retired.drain(..) {
            self.ref_counts[block as usize] -= 1;
            match self.entries.get_mut(&block) {
                _ if self.ref_counts[block as usize] > 0 => {}
                Some(entry) => {
                    self.clock += 1;
                    entry.last_used = self.clock;
                    self.evictable.insert(self.clock, block);
                }
                None => self.free.push(Reverse(block)),
            }
        }
    }

    /// The cached block for `key`, and the serial number of its entry.
    pub fn find(&self, key: &K) -> Option<(u32, u64)> {
        self.by_key.get(key).map(|&block| (block, self.entries[&block].serial))
    }

    pub fn is_cached(&self, block: u32) -> bool {
        self.entries.contains_key(&block)
    }

    /// Caches a block that is held, unless it or `key` is cached already. Returns whether it did.
    pub fn insert(&mut self, key: K, block: u32) -> bool {
        let is_new = !self.by_key.contains_key(&key) && !self.is_cached(block);
        if is_new {
            self.clock += 1;
            self.by_key.insert(key, block);
            self.entries.insert(block, Entry { key, serial: self.clock, last_used: 0 });
        }
        is_new
    }

    /// Takes a block out of the cache, which frees it if nobody holds it.
    pub fn forget(&mut self, block: u32) {
        if self.remove_entry(block) && self.ref_counts[block as usize] == 0 {
            self.free.push(Reverse(block));
        }
    }

    pub fn forget_all(&mut self) {
        self.by_key.clear();
        self.entries.clear();
        self.free.extend(mem::take(&mut self.evictable).into_values().map(Reverse));
    }

    fn remove_entry(&mut self, block: u32) -> bool {
        let Some(entry) = self.entries.remove(&block) else { return false };
        self.by_key.remove(&entry.key);
        self.evictable.remove(&entry.last_used);
        true
    }
}
