//! What a back end keeps for sequences from step to step, in three pools that are numbered apart and grow apart.

use std::ops::{Index, IndexMut};

/// The tokens in one page of the KV cache: vLLM's block size.
pub const PAGE: usize = 16;

/// A kind of memory that a sequence holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Pool {
    /// The KV cache of the layers that see the whole sequence, and the tokens themselves.
    Pages,
    /// The KV cache of the layers with a sliding window. A sequence gives back the pages that have left its window.
    WindowPages,
    /// The state of the recurrent layers. It has one slot for a whole sequence, and cannot be rewound.
    States,
}

impl Pool {
    pub(crate) const ALL: [Self; 3] = [Self::Pages, Self::WindowPages, Self::States];

    /// The slots in one page or state.
    pub(crate) fn slots(self) -> usize {
        if self == Self::States { 1 } else { PAGE }
    }
}

/// The window pages that let a sequence of any length go on: those of its window, the one that it fills, and the next.
pub fn pages_for_window(window: usize) -> usize {
    window.div_ceil(PAGE).saturating_add(2)
}

/// A value for each [`Pool`].
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct PerPool<T>([T; 3]);

impl<T> PerPool<T> {
    pub fn from_fn(value: impl FnMut(Pool) -> T) -> Self {
        Self(Pool::ALL.map(value))
    }
}

impl<T> Index<Pool> for PerPool<T> {
    type Output = T;

    fn index(&self, pool: Pool) -> &T {
        &self.0[pool as usize]
    }
}

impl<T> IndexMut<Pool> for PerPool<T> {
    fn index_mut(&mut self, pool: Pool) -> &mut T {
        &mut self.0[pool as usize]
    }
}
