//! Dot products straight from the stored weights: a few rows of `x`, as fast as memory supplies the weights.

use super::{
    decoder::{Decoder, blocks, zero_padded},
    product::{GROUP, Product},
};
use crate::cpu::{simd::prefetch, weights::Matrix};
use fearless_simd::{f32x8, prelude::*};

/// How many bytes ahead of their use weights are asked for.
const LOOKAHEAD: usize = 512;

/// Calls `emit(row of x, row of weights, product)` for every pair. `x` has `rows` rows, each padded to whole groups.
#[inline(always)]
pub fn dot_products<S: Simd, D: Decoder<B>, const B: usize>(
    simd: S,
    weights: Matrix,
    x: &[D::Number],
    rows: usize,
    mut emit: impl FnMut(usize, usize, f32),
) {
    for first in (0..rows).step_by(4) {
        let x = &x.as_chunks().0[first * weights.cols.div_ceil(GROUP)..];
        let emit = |row, col, product| emit(first + row, col, product);
        match rows - first {
            1 => stream::<S, D, B, 4, 1>(simd, weights, x, emit),
            2 => stream::<S, D, B, 4, 2>(simd, weights, x, emit),
            3 => stream::<S, D, B, 3, 3>(simd, weights, x, emit),
            _ => stream::<S, D, B, 2, 4>(simd, weights, x, emit),
        }
    }
}

/// Takes `X` rows of `x` through `W` parts of the weights side by side. Memory serves several streams faster than one.
#[inline(always)]
fn stream<S: Simd, D: Decoder<B>, const B: usize, const W: usize, const X: usize>(
    simd: S,
    weights: Matrix,
    x: &[[D::Number; GROUP]],
    mut emit: impl FnMut(usize, usize, f32),
) {
    let (whole, groups, part) = (weights.pitch() / B, weights.cols.div_ceil(GROUP), weights.rows.div_ceil(W));
    let x: [_; X] = std::array::from_fn(|row| x[row * groups..][..groups].split_at(whole));
    for offset in 0..part {
        let rows: [_; W] = std::array::from_fn(|w| (w * part + offset).min(weights.rows - 1));
        let stored: [_; W] = std::array::from_fn(|w| blocks::<B>(weights, rows[w]));
        let mut sums = [[f32x8::splat(simd, 0.0); X]; W];
        for group in 0..whole {
            for (sums, (blocks, _)) in sums.iter_mut().zip(stored) {
                prefetch(simd, blocks[group].as_ptr().wrapping_add(LOOKAHEAD), B);
                let decoded = D::decode(simd, &blocks[group]);
                for (sum, (x, _)) in sums.iter_mut().zip(x) {
                    *sum = D::Number::dot(decoded, &x[group], *sum);
                }
            }
        }
        for w in 0..W {
            if groups > whole {
                let decoded = D::decode(simd, &zero_padded(stored[w].1));
                for (sum, (_, last)) in sums[w].iter_mut().zip(x) {
                    *sum = D::Number::dot(decoded, &last[0], *sum);
                }
            }
            for (row, sum) in sums[w].into_iter().enumerate() {
                emit(row, rows[w], sum.reduce_sum());
            }
        }
    }
}
