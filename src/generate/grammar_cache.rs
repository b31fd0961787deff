//! The grammars that were compiled most recently.

use super::Guide;
use anyhow::Result;
use std::{
    collections::VecDeque,
    sync::{Mutex, PoisonError},
};

/// An agent sends the same tools with every call, and may take turns with a few other sets.
const CAPACITY: usize = 4;

#[derive(Default)]
pub struct GrammarCache<K> {
    /// The most recently used comes first.
    entries: Mutex<VecDeque<(K, Guide)>>,
}

impl<K: PartialEq> GrammarCache<K> {
    /// Other threads can use the cache while `compile` runs.
    pub fn get_or_compile(&self, key: K, compile: impl FnOnce() -> Result<Guide>) -> Result<Guide> {
        let entries = || self.entries.lock().unwrap_or_else(PoisonError::into_inner);
        let found = entries().iter().find(|(known, _)| *known == key).map(|(_, guide)| guide.clone());
        let (guide, mut entries) = (found.map_or_else(compile, Ok)?, entries());
        entries.retain(|(known, _)| *known != key);
        entries.push_front((key, guide.clone()));
        entries.truncate(CAPACITY);
        Ok(guide)
    }
}
