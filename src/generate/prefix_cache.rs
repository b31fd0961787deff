//! The prefix cache: finds the KV page that holds given tokens after a given prefix, and evicts the least recently used.

use crate::graph::PAGE;
use std::collections::{BTreeMap, HashMap};

/// Identifies the tokens of some full pages, from position 0 on. Unlike a hash, it cannot collide. No number is used twice,
/// so the pages that followed an evicted page cannot be found after that page is rewritten.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Prefix {
    /// Each salt starts a tree of pages that no other salt can reach.
    Empty {
        salt: u64,
    },
    Pages(u64),
}

/// The prefix before a page, and the page's own tokens.
pub type Key = (Prefix, [u32; PAGE]);

struct Entry {
    key: Key,
    /// The page's key in `evictable`, if it is there.
    last_used: u64,
}

#[derive(Default)]
pub struct PrefixCache {
    /// The page, and the prefix that ends with it.
    by_key: HashMap<Key, (u32, Prefix)>,
    by_page: HashMap<u32, Entry>,
    /// The pages that no sequence holds, the least recently used first.
    evictable: BTreeMap<u64, u32>,
    clock: u64,
}

impl PrefixCache {
    pub fn evictable(&self) -> usize {
        self.evictable.len()
    }

    /// Looks up the page for `key`, and protects it from eviction.
    pub fn claim(&mut self, key: &Key) -> Option<(u32, Prefix)> {
        let &(page, prefix) = self.by_key.get(key)?;
        self.evictable.remove(&self.by_page[&page].last_used);
        Some((page, prefix))
    }

    /// Adds a page that a sequence holds, and returns the prefix that ends with it.
    pub fn insert(&mut self, key: Key, page: u32) -> Prefix {
        self.clock += 1;
        self.by_key.insert(key, (page, Prefix::Pages(self.clock)));
        self.by_page.insert(page, Entry { key, last_used: 0 });
        Prefix::Pages(self.clock)
    }

    /// Keeps a page that no sequence holds any more. Returns false if the page is not in this cache.
    pub fn mark_evictable(&mut self, page: u32) -> bool {
        let Some(entry) = self.by_page.get_mut(&page) else { return false };
        self.clock += 1;
        entry.last_used = self.clock;
        self.evictable.insert(self.clock, page);
        true
    }

    /// Removes and returns the least recently used page.
    pub fn evict(&mut self) -> Option<u32> {
        let (_, page) = self.evictable.pop_first()?;
        self.by_key.remove(&self.by_page.remove(&page)?.key);
        Some(page)
    }

    /// Empties the cache, and returns the pages that no sequence holds.
    pub fn clear(&mut self) -> impl Iterator<Item = u32> + use<> {
        self.by_key.clear();
        self.by_page.clear();
        std::mem::take(&mut self.evictable).into_values()
    }
}
