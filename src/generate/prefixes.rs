//! Finds the cache page that holds some tokens after some prefix, and remembers which pages nobody is using.

use crate::graph::PAGE;
use std::collections::{BTreeMap, HashMap};

/// Stands for the tokens of some whole pages, from position 0 on. No number is used twice, so a page that is
/// overwritten cannot lend its old successors to its new tokens.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Prefix {
    /// Each salt starts a tree of pages that no other salt can reach.
    Empty {
        salt: u64,
    },
    Pages(u64),
}

/// What precedes a page, and its own tokens.
pub type Key = (Prefix, [u32; PAGE]);

struct Entry {
    key: Key,
    /// Its place in `idle`, if it is there.
    idle_since: u64,
}

#[derive(Default)]
pub struct Prefixes {
    /// The page, and the prefix that ends with it.
    by_key: HashMap<Key, (u32, Prefix)>,
    by_page: HashMap<u32, Entry>,
    /// The pages that no sequence holds, the least recently used first.
    idle: BTreeMap<u64, u32>,
    clock: u64,
}

impl Prefixes {
    pub fn idle(&self) -> usize {
        self.idle.len()
    }

    /// The page for `key`, which is then in use.
    pub fn claim(&mut self, key: &Key) -> Option<(u32, Prefix)> {
        let &(page, prefix) = self.by_key.get(key)?;
        self.idle.remove(&self.by_page[&page].idle_since);
        Some((page, prefix))
    }

    /// Notes what a page in use holds.
    pub fn insert(&mut self, key: Key, page: u32) -> Prefix {
        self.clock += 1;
        self.by_key.insert(key, (page, Prefix::Pages(self.clock)));
        self.by_page.insert(page, Entry { key, idle_since: 0 });
        Prefix::Pages(self.clock)
    }

    /// Keeps a page that is no longer in use. Returns false if its tokens are not known.
    pub fn keep(&mut self, page: u32) -> bool {
        let Some(entry) = self.by_page.get_mut(&page) else { return false };
        self.clock += 1;
        entry.idle_since = self.clock;
        self.idle.insert(self.clock, page);
        true
    }

    /// Forgets the page that has been idle longest.
    pub fn evict(&mut self) -> Option<u32> {
        let (_, page) = self.idle.pop_first()?;
        self.by_key.remove(&self.by_page.remove(&page)?.key);
        Some(page)
    }

    /// Forgets every page, and returns those that were idle.
    pub fn clear(&mut self) -> impl Iterator<Item = u32> + use<> {
        self.by_key.clear();
        self.by_page.clear();
        std::mem::take(&mut self.idle).into_values()
    }
}
