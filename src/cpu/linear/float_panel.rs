//! A panel of weights as floats, in the order that the matrix product reads them.

use super::DEPTH;
use crate::cpu::simd::LANES;
use bytemuck::{Pod, Zeroable};

/// A float product has this many partial sums, or *ways*, as a dot product has in the lanes of its vector.
pub const WAYS: usize = 8;

pub type Vector = [f32; LANES];

/// Column k is in way `k % WAYS`.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct FloatPanel(pub [Way; WAYS]);

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Way {
    pub columns: [Vector; DEPTH / WAYS],
    /// Keeps the ways out of each other's cache sets.
    padding: Vector,
}

impl FloatPanel {
    #[inline(always)]
    pub fn set(&mut self, col: usize, weights: Vector) {
        self.0[col % WAYS].columns[col / WAYS] = weights;
    }
}
