//! The recurrent layers' state. It cannot be rewound, so a sequence goes back, or reuses a prefix, only to a snapshot.
//!
//! A snapshot costs no copy: a span reads its state from one slot and writes it to another, and the first is the snapshot.

use super::{Checkpoints, Prefix};
use crate::{
    generate::{allocator::Allocator, policy::CACHED_CHECKPOINTS},
    graph::{PAGE, StateSlots},
};

pub struct States {
    /// A state is cached by the prefix that it follows.
    pub blocks: Allocator<Prefix>,
    is_used: bool,
}

#[derive(Clone, Copy)]
struct Snapshot {
    /// The number of tokens that the state has taken in.
    position: usize,
    slot: u32,
}

#[derive(Default)]
pub struct SequenceState {
    /// The oldest first. The last is the current state.
    snapshots: Vec<Snapshot>,
    pub reserved: usize,
    /// The key of the latest snapshot of the answer so far, which the next one replaces in the cache.
    latest: Option<Prefix>,
}

impl States {
    pub fn new(limit: usize) -> Self {
        Self { blocks: Allocator::new(limit, CACHED_CHECKPOINTS), is_used: limit > 0 }
    }

    pub fn is_used(&self) -> bool {
        self.is_used
    }

    /// A sequence needs a slot only if it has none that it alone holds.
    pub fn reserve(&mut self, state: &mut SequenceState) -> bool {
        let needs_slot = state.snapshots.last().is_none_or(|current| self.blocks.is_shared(current.slot));
        !self.is_used || self.blocks.reserve(&mut state.reserved, usize::from(needs_slot))
    }

    pub fn has_spare(&self, state: &SequenceState) -> bool {
        state.reserved + self.blocks.available() > 0
    }

    /// The slots of a span from `start` to `end`. With `snapshot`, it leaves the current state as it is, if there is room.
    pub fn advance(&mut self, state: &mut SequenceState, start: usize, end: usize, snapshot: bool) -> StateSlots {
        if !self.is_used {
            return StateSlots::default();
        }
        let current = state.snapshots.pop();
        let to = match current {
            Some(Snapshot { slot, .. })
                if !self.blocks.is_shared(slot) && !((snapshot || self.blocks.is_cached(slot)) && self.has_spare(state)) =>
            {
                self.blocks.forget(slot);
                slot
            }
            _ => {
                state.snapshots.extend(current);
                self.blocks.take(&mut state.reserved)
            }
        };
        debug_assert_eq!(current.map_or(0, |current| current.position), start);
        state.snapshots.push(Snapshot { position: end, slot: to });
        StateSlots { from: current.map_or(to, |current| current.slot), to }
    }

    /// Whether the cache has the state after `prefixes`, if the model needs one.
    pub fn has(&self, prefixes: &[Prefix]) -> bool {
        !self.is_used || self.find(prefixes).is_some()
    }

    /// Goes on from the state that [`Self::has`] found.
    pub fn resume(&mut self, state: &mut SequenceState, prefixes: &[Prefix]) {
        let Some(slot) = self.find(prefixes) else { return };
        self.blocks.share(slot, &mut state.reserved);
        self.rewind(state, 0);
        state.snapshots.push(Snapshot { position: prefixes.len() * PAGE, slot });
    }

    /// Drops the states past `length` tokens, and returns the position of the one that is then current.
    pub fn rewind(&mut self, state: &mut SequenceState, length: usize) -> usize {
        state.snapshots.extract_if(.., |snapshot| snapshot.position > length).for_each(|past| self.blocks.retire(past.slot));
        if self.is_used { state.snapshots.last().map_or(0, |current| current.position) } else { length }
    }

    /// Hands the snapshots before `position` to the cache, or frees those that do not end one of the `prefixes`.
    pub fn release_before(&mut self, state: &mut SequenceState, position: usize, prefixes: &[Prefix], checkpoints: Checkpoints) {
        for Snapshot { position, slot } in state.snapshots.extract_if(.., |snapshot| snapshot.position < position) {
            let prefix = prefixes.get(..position / PAGE).and_then(<[_]>::last).filter(|_| position.is_multiple_of(PAGE));
            if let Some(&prefix) = prefix
                && self.blocks.insert(prefix, slot)
                && checkpoints.iter().all(|checkpoint| checkpoint != position)
                && let Some((older, _)) = state.latest.replace(prefix).and_then(|older| self.blocks.find(&older))
            {
                self.blocks.forget(older);
            }
            self.blocks.retire(slot);
        }
    }

    pub fn release(&mut self, state: &mut SequenceState, prefixes: &[Prefix], checkpoints: Checkpoints) {
        self.release_before(state, usize::MAX, prefixes, checkpoints);
    }

    fn find(&self, prefixes: &[Prefix]) -> Option<u32> {
        self.blocks.find(prefixes.last()?).map(|(slot, _)| slot)
    }
}
