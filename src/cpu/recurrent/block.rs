//! Matrices of 16×16, in which the delta rule does all its products. A larger matrix is a slice of them, padded with zeros.

use crate::cpu::simd::{self, LANES, dispatch, is_wide, load, multiply};
use fearless_simd::{f32x16, prelude::*};

pub type Vector = [f32; LANES];
pub type Block = [Vector; LANES];

pub const ZERO: Block = [[0.0; LANES]; LANES];

/// `c += a · b`, for as many rows as `c` has. A row's result does not depend on the others.
#[inline(never)]
pub fn add_product<S: Simd>(simd: S, c: &mut [Vector], a: &[Vector], b: &Block) {
    dispatch!(simd => {
        // Eight registers of sums hide the latency of a multiplication.
        let done = if is_wide::<S>() { add_strips::<S, 8>(simd, c, a, b) } else { add_strips::<S, 4>(simd, c, a, b) };
        add_strips::<S, 1>(simd, &mut c[done..], &a[done..], b);
    });
}

/// Takes `R` rows at a time, and returns how many it took.
#[inline(always)]
fn add_strips<S: Simd, const R: usize>(simd: S, c: &mut [Vector], a: &[Vector], b: &Block) -> usize {
    let strips = c.as_chunks_mut::<R>().0;
    for (c, a) in strips.iter_mut().zip(a.as_chunks::<R>().0) {
        let (mut sums, mut rows) = ([f32x16::splat(simd, 0.0); R], [&a[0][..]; R]);
        for r in 0..R {
            (sums[r], rows[r]) = (c[r].simd_into(simd), &a[r]);
        }
        let sums = multiply(
            sums,
            rows,
            LANES,
            #[inline(always)]
            |k| b[k].simd_into(simd),
        );
        for (c, sum) in c.iter_mut().zip(sums) {
            *c = *sum;
        }
    }
    strips.len() * R
}

#[inline(always)]
pub fn transposed<S: Simd>(simd: S, block: &Block) -> Block {
    let mut result = ZERO;
    simd::transpose(simd, block.as_flattened(), LANES, result.as_flattened_mut());
    result
}

/// Multiplies row i of each block by `factors[i]`.
#[inline(always)]
pub fn scale_rows<S: Simd>(simd: S, blocks: &mut [Block], factors: Vector) {
    for block in blocks {
        for (row, factor) in block.iter_mut().zip(factors) {
            *row = *(f32x16::simd_from(simd, *row) * factor);
        }
    }
}

/// Lane by lane.
#[inline(always)]
pub fn times<S: Simd>(simd: S, a: Vector, b: Vector) -> Vector {
    *(f32x16::simd_from(simd, a) * f32x16::simd_from(simd, b))
}

/// The dot product of a row of two matrices that are one block high.
#[inline(always)]
pub fn dot<S: Simd>(simd: S, a: &[Block], b: &[Block], row: usize) -> f32 {
    let mut sums = f32x16::splat(simd, 0.0);
    for (a, b) in a.iter().zip(b) {
        sums = f32x16::simd_from(simd, a[row]).mul_add(b[row], sums);
    }
    sums.reduce_sum()
}

/// Fills a row of a matrix that is one block high.
#[inline(always)]
pub fn set_row<S: Simd>(simd: S, blocks: &mut [Block], row: usize, values: &[f32]) {
    for (block, values) in blocks.iter_mut().zip(values.chunks(LANES)) {
        block[row] = *load(simd, values);
    }
}
