//! Weights that are floats: their decoders, and dot products straight from them for a few rows of `x`.

use super::{DEPTH, Output, lookahead};
use crate::cpu::{
    simd::{LANES, columns, prefetch, widen_halves},
    weights::Matrix,
};
use bytemuck::cast_slice;
use fearless_simd::{f32x8, prelude::*, u8x16, u8x32, u16x8, u16x16};
use std::{array::from_fn, ops::Range};

/// Weights that are decoded together. Rows of `x` are padded to a multiple.
pub const GROUP: usize = 32;

/// Reads [`GROUP`] weights with any alignment.
pub trait FloatDecoder<const BYTES: usize> {
    fn decode<S: Simd>(simd: S, group: &[u8; BYTES]) -> [f32x8<S>; 4];
}

pub struct F32;
pub struct F16;
pub struct Bf16;
pub struct Fp8;

impl FloatDecoder<{ 4 * GROUP }> for F32 {
    #[inline(always)]
    fn decode<S: Simd>(simd: S, group: &[u8; 4 * GROUP]) -> [f32x8<S>; 4] {
        let [a, b, c, d] = [bytes(simd, group), bytes(simd, &group[32..]), bytes(simd, &group[64..]), bytes(simd, &group[96..])];
        [a.bitcast(), b.bitcast(), c.bitcast(), d.bitcast()]
    }
}

impl FloatDecoder<{ 2 * GROUP }> for F16 {
    #[inline(always)]
    fn decode<S: Simd>(simd: S, group: &[u8; 2 * GROUP]) -> [f32x8<S>; 4] {
        [halves(simd, group), halves(simd, &group[16..]), halves(simd, &group[32..]), halves(simd, &group[48..])]
    }
}

impl FloatDecoder<{ 2 * GROUP }> for Bf16 {
    #[inline(always)]
    fn decode<S: Simd>(simd: S, group: &[u8; 2 * GROUP]) -> [f32x8<S>; 4] {
        let (a, b) = bytes(simd, group).bitcast::<u16x16<S>>().widen();
        let (c, d) = bytes(simd, &group[32..]).bitcast::<u16x16<S>>().widen();
        [(a << 16).bitcast(), (b << 16).bitcast(), (c << 16).bitcast(), (d << 16).bitcast()]
    }
}

impl FloatDecoder<{ 4 + GROUP }> for Fp8 {
    /// E4M3's fields, in an f16's, make a number that is 256 times too small.
    #[inline(always)]
    fn decode<S: Simd>(simd: S, group: &[u8; 4 + GROUP]) -> [f32x8<S>; 4] {
        let (scale, (low, high)) = (256.0 * f32::from_le_bytes(from_fn(|at| group[at])), bytes(simd, &group[4..]).widen());
        let ((a, b), (c, d)) = (((low + (low & 128)) << 7).split(), ((high + (high & 128)) << 7).split());
        let widen = {
            #[inline(always)]
            |halves: u16x8<S>| widen_halves(halves) * scale
        };
        [widen(a), widen(b), widen(c), widen(d)]
    }
}

#[inline(always)]
fn bytes<S: Simd>(simd: S, from: &[u8]) -> u8x32<S> {
    u8x32::from_slice(simd, &from[..32])
}

#[inline(always)]
fn halves<S: Simd>(simd: S, from: &[u8]) -> f32x8<S> {
    widen_halves(u8x16::from_slice(simd, &from[..16]).bitcast())
}

#[cold]
fn zero_padded<const B: usize>(rest: &[u8]) -> [u8; B] {
    let mut group = [0; B];
    group[..rest.len()].copy_from_slice(rest);
    group
}

/// Decodes some columns of every row. Vector v of row r goes to `r · down + v · across`.
#[inline(always)]
pub fn widen<S: Simd, D: FloatDecoder<B>, const B: usize>(
    simd: S,
    weights: Matrix,
    cols: Range<usize>,
    to: &mut [[f32; LANES]],
    [down, across]: [usize; 2],
) {
    let (part, pitch) = (cols.start * B / GROUP..weights.dtype.row_bytes(cols.end), weights.pitch());
    let ahead = 2048usize.div_ceil(part.len()) * pitch;
    for (row, bytes) in weights.bytes.chunks(pitch).enumerate() {
        let (groups, rest) = bytes[part.clone()].as_chunks();
        let last = (!rest.is_empty()).then(|| zero_padded(rest));
        for (first, groups) in [(0, groups), (groups.len(), last.as_slice())] {
            for (at, group) in (first..).zip(groups) {
                prefetch(simd, group.as_ptr().wrapping_add(ahead), B);
                let ([a, b, c, d], at) = (D::decode(simd, group), row * down + 2 * at * across);
                (to[at], to[at + across]) = (*a.combine(b), *c.combine(d));
            }
        }
    }
}

/// Decodes some columns of up to [`LANES`] rows, and calls `each` with the number of every column and its weights. They
/// start at a whole group, and are padded to one.
#[inline(always)]
pub fn transpose<S: Simd, D: FloatDecoder<B>, const B: usize>(
    simd: S,
    weights: Matrix,
    cols: Range<usize>,
    mut each: impl FnMut(usize, [f32; LANES]),
) {
    let (pitch, mut square) = (weights.pitch(), [[[0.0; 8]; 4]; LANES]);
    for first in cols.clone().step_by(GROUP) {
        for (to, bytes) in square.iter_mut().zip(weights.bytes.chunks_exact(pitch)) {
            let bytes = &bytes[first * B / GROUP..];
            let [a, b, c, d] = match bytes.first_chunk() {
                Some(group) => D::decode(simd, group),
                None => D::decode(simd, &zero_padded(bytes)),
            };
            *to = [*a, *b, *c, *d];
        }
        for quad in (0..GROUP).step_by(4) {
            let quads = columns(
                simd,
                #[inline(always)]
                |row| cast_slice(&square[row].as_flattened()[quad..]),
            );
            for (col, weights) in (first - cols.start + quad..).zip(quads) {
                each(col, bytemuck::cast(*weights));
            }
        }
    }
}

/// Multiplies by the output's rows of `x`, as fast as memory supplies the weights.
#[inline(always)]
pub fn dot_products<S: Simd, D: FloatDecoder<B>, const B: usize>(simd: S, weights: Matrix, y: &mut Output) {
    for first in y.rows().step_by(4) {
        match y.rows().end - first {
            1 => stream::<S, D, B, 4, 1>(simd, weights, first, y),
            2 => stream::<S, D, B, 4, 2>(simd, weights, first, y),
            3 => stream::<S, D, B, 3, 3>(simd, weights, first, y),
            _ => stream::<S, D, B, 2, 4>(simd, weights, first, y),
        }
    }
}

/// Takes `X` rows of `x` through `W` rows of the weights side by side. Memory serves several streams faster than one.
#[inline(always)]
fn stream<S: Simd, D: FloatDecoder<B>, const B: usize, const W: usize, const X: usize>(
    simd: S,
    weights: Matrix,
    first: usize,
    y: &mut Output,
) {
    let (pitch, lookahead) = (weights.pitch(), lookahead(weights, W));
    let x: [&[[f32; GROUP]]; X] = from_fn(|row| y.x.row(first + row).as_chunks().0);
    for top in (0..weights.rows).step_by(W) {
        let rows: [_; W] = from_fn(|w| (top + w).min(weights.rows - 1));
        let ahead: [_; W] = from_fn(|w| y.ahead(weights.bytes, rows[w] * pitch + lookahead));
        let stored: [_; W] = from_fn(|w| weights.bytes[rows[w] * pitch..][..pitch].as_chunks::<B>());
        let mut totals = [[0.0; X]; W];
        for start in (0..pitch.div_ceil(B)).step_by(DEPTH / GROUP) {
            let (end, mut sums) = (start + DEPTH / GROUP, [[f32x8::splat(simd, 0.0); X]; W]);
            for at in start..end.min(pitch / B) {
                for ((sums, (groups, _)), ahead) in sums.iter_mut().zip(stored).zip(ahead) {
                    prefetch(simd, ahead.wrapping_add(at * B), B);
                    add_products(D::decode(simd, &groups[at]), x, at, sums);
                }
            }
            for w in 0..W {
                if pitch % B > 0 && pitch / B < end {
                    add_products(D::decode(simd, &zero_padded(stored[w].1)), x, pitch / B, &mut sums[w]);
                }
                for (total, sum) in totals[w].iter_mut().zip(sums[w]) {
                    *total += sum.reduce_sum();
                }
            }
        }
        for (col, totals) in rows.into_iter().zip(totals) {
            for (row, total) in (first..).zip(totals) {
                y.put_one(row, col, total);
            }
        }
    }
}

/// Adds the products with group number `at` of each row of `x`.
#[inline(always)]
fn add_products<S: Simd, const X: usize>(weights: [f32x8<S>; 4], x: [&[[f32; GROUP]]; X], at: usize, sums: &mut [f32x8<S>; X]) {
    for (sum, x) in sums.iter_mut().zip(x) {
        for (weights, &x) in weights.iter().zip(x[at].as_chunks::<8>().0) {
            *sum = weights.mul_add(x, *sum);
        }
    }
}
