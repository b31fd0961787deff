//! Dot products straight from the stored weights: a few rows of `x`, as fast as memory supplies the weights.

use super::{
    decoder::Decoder,
    format::zero_padded,
    product::{GROUP, Product},
};
use crate::cpu::{pool::Tile, simd::prefetch, weights::Matrix};
use fearless_simd::{f32x8, prelude::*};

/// How many bytes ahead of their use weights are asked for.
const LOOKAHEAD: usize = 512;

/// Where products go: `y[first[0] + r][first[1] + c] = product · scales[r] + bias[c]`.
pub struct Results<'a, 'b> {
    pub y: &'a mut Tile<'b, f32>,
    pub first: [usize; 2],
    /// One for each row of `x`.
    pub scales: &'a [f32],
    pub bias: Option<&'a [f32]>,
}

/// A staged row's numbers, and the sum of each group of them.
type Row<'a, N> = (&'a [[N; GROUP]], &'a [f32]);

#[inline(always)]
pub fn dot_products<S: Simd, D: Decoder<B>, const B: usize>(simd: S, weights: Matrix, x: &[f32], results: Results) {
    let Results { y, first: [top, left], scales, bias } = results;
    let groups = weights.pitch().div_ceil(B) * D::GROUPS;
    let words = D::Number::words(groups);
    for first in (0..scales.len()).step_by(4) {
        let x = |row: usize| {
            let (numbers, sums) = x[(first + row) * words..][..words].split_at(groups * GROUP * size_of::<D::Number>() / 4);
            (bytemuck::cast_slice(numbers).as_chunks().0, sums)
        };
        let emit = |row: usize, col: usize, product: f32| {
            y.row(top + first + row)[left + col] = product * scales[first + row] + bias.map_or(0.0, |bias| bias[col]);
        };
        match scales.len() - first {
            1 => stream::<S, D, B, 4, 1>(simd, weights, std::array::from_fn(x), emit),
            2 => stream::<S, D, B, 4, 2>(simd, weights, std::array::from_fn(x), emit),
            3 => stream::<S, D, B, 3, 3>(simd, weights, std::array::from_fn(x), emit),
            _ => stream::<S, D, B, 2, 4>(simd, weights, std::array::from_fn(x), emit),
        }
    }
}

/// Takes `X` rows of `x` through `W` parts of the weights side by side. Memory serves several streams faster than one.
#[inline(always)]
fn stream<S: Simd, D: Decoder<B>, const B: usize, const W: usize, const X: usize>(
    simd: S,
    weights: Matrix,
    x: [Row<D::Number>; X],
    mut emit: impl FnMut(usize, usize, f32),
) {
    let (pitch, part) = (weights.pitch(), weights.rows.div_ceil(W));
    for offset in 0..part {
        let rows: [_; W] = std::array::from_fn(|w| (w * part + offset).min(weights.rows - 1));
        let stored: [_; W] = std::array::from_fn(|w| weights.bytes[rows[w] * pitch..][..pitch].as_chunks::<B>());
        let mut sums = [[f32x8::splat(simd, 0.0); X]; W];
        for at in 0..pitch / B {
            for (sums, (blocks, _)) in sums.iter_mut().zip(stored) {
                prefetch(simd, blocks[at].as_ptr().wrapping_add(LOOKAHEAD), B);
                *sums = add_block::<S, D, B, X>(simd, &blocks[at], x, at, *sums);
            }
        }
        for w in 0..W {
            if D::RAGGED && pitch % B > 0 {
                sums[w] = add_block::<S, D, B, X>(simd, &zero_padded(stored[w].1), x, pitch / B, sums[w]);
            }
            for (row, sum) in sums[w].into_iter().enumerate() {
                emit(row, rows[w], sum.reduce_sum());
            }
        }
    }
}

/// Adds the products with block number `at` of a row of weights.
#[inline(always)]
fn add_block<S: Simd, D: Decoder<B>, const B: usize, const X: usize>(
    simd: S,
    block: &[u8; B],
    x: [Row<D::Number>; X],
    at: usize,
    mut sums: [f32x8<S>; X],
) -> [f32x8<S>; X] {
    let numbers: [_; X] = std::array::from_fn(|row| &x[row].0[at * D::GROUPS..(at + 1) * D::GROUPS]);
    let offsets = D::decode(
        simd,
        block,
        #[inline(always)]
        |group, weights| {
            for (sum, numbers) in sums.iter_mut().zip(numbers) {
                *sum = D::Number::dot(weights, D::SPLIT, &numbers[group], *sum);
            }
        },
    );
    if let Some(offsets) = offsets {
        for (sum, (_, totals)) in sums.iter_mut().zip(x) {
            *sum = offsets.mul_add(f32x8::from_slice(simd, &totals[at * D::GROUPS..][..8]), *sum);
        }
    }
    sums
}
