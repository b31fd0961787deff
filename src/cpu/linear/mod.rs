//! `y = weight · x + bias`, with the weights read where they lie.
//!
//! Rows of `x` are staged in batches of [`LANES`]. A batch of a few rows takes dot products straight from the stored
//! weights, as fast as memory supplies them. A fuller one is turned into a panel, with a row in each lane, and is
//! multiplied by a band of weights that was decoded once for all batches.

mod decoder;
mod product;

use super::{
    Workers,
    buffer::{carve, carved},
    number::Number,
    pool::Tile,
    simd::{LANES, STRIP, prefetch, transpose, update},
};
use crate::{
    graph::Math,
    tensor::{Bytes, DType, Tensor},
};
use bytemuck::{cast_slice, cast_slice_mut};
use decoder::{Bf16, Decoder, Dequantized, F16, F32, Q8};
use fearless_simd::{dispatch, f32x8, prelude::*};
use product::{GROUP, Product};

/// The most rows for which dot products beat a panel.
const FEW: usize = 8;
/// Rows of weights that are decoded at a time.
const BAND: usize = 8 * STRIP;
/// How many bytes ahead of their use weights are asked for.
const LOOKAHEAD: usize = 2048;

/// A tensor's bytes.
pub struct Matrix {
    bytes: Bytes,
    dtype: DType,
    pub rows: usize,
    pub cols: usize,
}

impl Matrix {
    pub fn new(tensor: &Tensor) -> Self {
        Self { bytes: tensor.bytes(), dtype: tensor.dtype(), rows: tensor.rows(), cols: tensor.cols() }
    }

    pub fn read_row(&self, row: usize, out: &mut [f32]) {
        let pitch = self.dtype.row_bytes(self.cols);
        self.dtype.decode(&self.bytes[row * pitch..][..pitch], out);
    }
}

pub struct Linear<'a> {
    pub x: &'a [f32],
    pub weight: &'a Matrix,
    pub bias: Option<&'a [f32]>,
}

impl Linear<'_> {
    /// What each thread needs for rows of `cols` weights.
    pub fn scratch_bytes(cols: usize) -> usize {
        carved::<f32>(BAND * cols.next_multiple_of(GROUP))
    }

    /// What `staging` must hold for an `x` of this shape.
    pub fn staging_bytes(rows: usize, cols: usize) -> usize {
        4 * rows.div_ceil(LANES) * batch_len::<f32>(cols)
    }

    pub fn run(&self, workers: &mut Workers, math: Math, staging: &mut [f32], y: &mut [f32]) {
        // Only x86 multiplies pairs of 16-bit integers faster than floats. Elsewhere they just save decoding.
        let integers = math == Math::Fast && (cfg!(target_arch = "x86_64") || self.x.len() <= FEW * self.weight.cols);
        match self.weight.dtype {
            DType::F32 => self.run_as::<F32, _>(workers, staging, y),
            DType::F16 => self.run_as::<F16, _>(workers, staging, y),
            DType::Bf16 => self.run_as::<Bf16, _>(workers, staging, y),
            DType::Q8 if integers => self.run_as::<Q8, _>(workers, staging, y),
            DType::Q8 => self.run_as::<Dequantized<Q8>, _>(workers, staging, y),
        }
    }

    fn run_as<D: Decoder<B>, const B: usize>(&self, Workers { level, pool }: &mut Workers, staging: &mut [f32], y: &mut [f32]) {
        let Matrix { rows: width, cols, .. } = *self.weight;
        let (rows, batch_len) = (self.x.len() / cols, batch_len::<D::Number>(cols));
        let staging = &mut staging[..rows.div_ceil(LANES) * batch_len];
        pool.tiles(staging, batch_len, [1, batch_len], |mut tile, scratch| {
            let batch = tile.rows().start;
            let x = &self.x[batch * LANES * cols..rows.min((batch + 1) * LANES) * cols];
            dispatch!(*level, simd => stage::<_, D::Number>(simd, x, cols, tile.row(batch), scratch));
        });

        let tasks = 4 * pool.threads();
        let shape = if rows <= FEW {
            // Long runs of weights stream best, but none is so long that the other threads wait for it.
            let pitch = self.weight.dtype.row_bytes(cols);
            [LANES, width.div_ceil(tasks).clamp((32 << 10) / pitch, (512 << 10) / pitch).max(1).next_multiple_of(LANES)]
        } else {
            [rows.div_ceil(tasks.div_ceil(width.div_ceil(BAND))).next_multiple_of(LANES), BAND]
        };
        pool.tiles(
            y,
            width,
            shape,
            |tile, scratch| dispatch!(*level, simd => self.tile::<_, D, B>(simd, staging, tile, scratch)),
        );
    }

    #[inline(always)]
    fn tile<S: Simd, D: Decoder<B>, const B: usize>(&self, simd: S, staging: &[f32], mut y: Tile<f32>, mut scratch: &mut [u8]) {
        let (rows, cols) = (y.rows(), y.cols());
        let (groups, pitch) = (self.weight.cols.div_ceil(GROUP), self.weight.dtype.row_bytes(self.weight.cols));
        let batch_len = batch_len::<D::Number>(self.weight.cols);
        let decoded = carve(&mut scratch, BAND * groups);
        let mut sums = [[0.0; BAND]; LANES];
        for first_col in cols.clone().step_by(BAND) {
            let width = BAND.min(cols.end - first_col);
            let band = Band { bytes: &self.weight.bytes[first_col * pitch..][..width * pitch], rows: width, pitch };
            if rows.len() > FEW {
                band.decode::<S, D, B>(simd, decoded);
            }
            for first_row in rows.clone().step_by(LANES) {
                let count = LANES.min(rows.end - first_row);
                let (scales, x) = staging[first_row / LANES * batch_len..][..batch_len].split_at(LANES);
                if count > FEW {
                    panel_product::<S, D::Number>(simd, &decoded[..width.next_multiple_of(STRIP) * groups], groups, x, &mut sums);
                } else {
                    band.dot_products::<S, D, B>(simd, cast_slice(x), &mut sums[..count]);
                }
                for (row, (sums, &scale)) in (first_row..).zip(sums.iter().zip(&scales[..count])) {
                    let bias = self.bias.map_or(&[0.0; BAND][..], |bias| &bias[first_col..]);
                    update(
                        simd,
                        &mut y.row(row)[first_col - cols.start..][..width],
                        [sums, bias],
                        #[inline(always)]
                        |_, [sum, bias]| sum.mul_add(scale, bias),
                    );
                }
            }
        }
    }
}

/// The 32-bit words of a staged batch: a scale for each row, then the rows padded to whole groups.
fn batch_len<N>(cols: usize) -> usize {
    LANES * (1 + cols.next_multiple_of(GROUP) * size_of::<N>() / 4)
}

#[inline(always)]
fn stage<S: Simd, N: Number>(simd: S, x: &[f32], cols: usize, batch: &mut [f32], mut scratch: &mut [u8]) {
    let (scales, numbers) = batch.split_at_mut(LANES);
    let words = numbers.len() / LANES;
    let (rows, panel) = if x.len() > FEW * cols { (carve(&mut scratch, numbers.len()), Some(numbers)) } else { (numbers, None) };
    for ((x, row), scale) in x.chunks(cols).zip(rows.chunks_mut(words)).zip(scales) {
        *scale = N::narrow(simd, x, cast_slice_mut(row));
    }
    if let Some(panel) = panel {
        rows[x.len() / cols * words..].fill(0.0);
        transpose(simd, rows, words, panel);
    }
}

#[inline(always)]
fn panel_product<S: Simd, N: Product>(
    simd: S,
    band: &[N::Stored],
    groups: usize,
    panel: &[f32],
    sums: &mut [[f32; BAND]; LANES],
) {
    simd.vectorize(
        #[inline(always)]
        || {
            let mut turned = [[0.0; LANES]; BAND];
            for (strip, turned) in band.chunks_exact(STRIP * groups).zip(turned.as_chunks_mut::<STRIP>().0) {
                let sums = N::strip(simd, std::array::from_fn(|row| &strip[row * groups..]), panel.as_chunks().0);
                for (turned, sums) in turned.iter_mut().zip(sums) {
                    *turned = *sums;
                }
            }
            transpose(simd, turned.as_flattened(), LANES, sums.as_flattened_mut());
        },
    );
}

/// Up to [`BAND`] stored rows.
#[derive(Clone, Copy)]
struct Band<'a> {
    bytes: &'a [u8],
    rows: usize,
    pitch: usize,
}

impl<'a> Band<'a> {
    /// A row's whole blocks, and the bytes that are left. Past the end, the last row repeats.
    #[inline(always)]
    fn row<const B: usize>(self, row: usize) -> (&'a [[u8; B]], &'a [u8]) {
        self.bytes[row.min(self.rows - 1) * self.pitch..][..self.pitch].as_chunks()
    }

    #[inline(always)]
    fn decode<S: Simd, D: Decoder<B>, const B: usize>(self, simd: S, decoded: &mut [<D::Number as Product>::Stored]) {
        for (row, decoded) in decoded.chunks_mut(self.pitch.div_ceil(B)).take(self.rows.next_multiple_of(STRIP)).enumerate() {
            let (blocks, rest) = self.row::<B>(row);
            for (block, decoded) in blocks.iter().zip(&mut *decoded) {
                fetch_ahead(simd, block.as_ptr(), B);
                *decoded = D::Number::store(D::decode(simd, block));
            }
            if !rest.is_empty() {
                decoded[blocks.len()] = D::Number::store(D::decode(simd, &zero_padded(rest)));
            }
        }
    }

    #[inline(always)]
    fn dot_products<S: Simd, D: Decoder<B>, const B: usize>(self, simd: S, x: &[D::Number], sums: &mut [[f32; BAND]]) {
        for (x, sums) in x.as_chunks().0.chunks(4 * self.pitch.div_ceil(B)).zip(sums.chunks_mut(4)) {
            match sums.len() {
                1 => self.dots::<S, D, B, 4, 1>(simd, x, sums),
                2 => self.dots::<S, D, B, 4, 2>(simd, x, sums),
                3 => self.dots::<S, D, B, 2, 3>(simd, x, sums),
                _ => self.dots::<S, D, B, 2, 4>(simd, x, sums),
            }
        }
    }

    /// Takes `W` rows of weights at a time against `X` rows of `x`.
    #[inline(always)]
    fn dots<S: Simd, D: Decoder<B>, const B: usize, const W: usize, const X: usize>(
        self,
        simd: S,
        x: &[[D::Number; GROUP]],
        out: &mut [[f32; BAND]],
    ) {
        let (whole, groups) = (self.pitch / B, self.pitch.div_ceil(B));
        let x: [_; X] = std::array::from_fn(|row| x[row * groups..][..groups].split_at(whole));
        for first in (0..self.rows).step_by(W) {
            let weights: [_; W] = std::array::from_fn(|row| self.row::<B>(first + row));
            let mut sums = [[f32x8::splat(simd, 0.0); X]; W];
            for group in 0..whole {
                // The next rows are asked for in the order that they lie in memory.
                fetch_ahead(simd, self.bytes.as_ptr().wrapping_add((first + W) * self.pitch + group * W * B), W * B);
                for w in 0..W {
                    let decoded = D::decode(simd, &weights[w].0[group]);
                    for (sum, x) in sums[w].iter_mut().zip(&x) {
                        *sum = D::Number::dot(decoded, &x.0[group], *sum);
                    }
                }
            }
            for w in 0..W {
                if groups > whole {
                    let decoded = D::decode(simd, &zero_padded(weights[w].1));
                    for (sum, x) in sums[w].iter_mut().zip(&x) {
                        *sum = D::Number::dot(decoded, &x.1[0], *sum);
                    }
                }
                for (out, sum) in out.iter_mut().zip(sums[w]) {
                    out[first + w] = sum.reduce_sum();
                }
            }
        }
    }
}

#[inline(always)]
fn fetch_ahead<S: Simd>(simd: S, start: *const u8, bytes: usize) {
    for line in 0..bytes.div_ceil(64) {
        prefetch(simd, start.wrapping_add(LOOKAHEAD + 64 * line));
    }
}

#[cold]
fn zero_padded<const B: usize>(bytes: &[u8]) -> [u8; B] {
    let mut block = [0; B];
    block[..bytes.len()].copy_from_slice(bytes);
    block
}
