//! `y = weight · x + bias`, with the weights read where they lie.
//!
//! Rows of `x` are staged in batches of [`LANES`]. A batch of a few rows goes to [`dots`]. A fuller one is turned into a
//! panel, with a row in each lane, and goes to [`band`].

mod band;
mod decoder;
mod dots;
mod grad;
mod product;

pub use grad::{LinearGrad, MatrixGrad};

use super::{
    Workers,
    buffer::{carve, carved},
    number::Number,
    pool::Tile,
    simd::{LANES, transpose, update},
    weights::Matrix,
};
use crate::{graph::Math, tensor::DType};
use band::BAND;
use bytemuck::{cast_slice, cast_slice_mut};
use decoder::{Bf16, Decoder, Dequantized, F16, F32, Q8};
use fearless_simd::{Simd, dispatch};
use product::GROUP;

/// The most rows for which dot products beat a panel.
const FEW: usize = 10;

pub struct Linear<'a> {
    pub x: &'a [f32],
    pub weight: Matrix<'a>,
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
            other => unreachable!("{other} weights are widened when they are loaded"),
        }
    }

    fn run_as<D: Decoder<B>, const B: usize>(&self, Workers { level, pool }: &mut Workers, staging: &mut [f32], y: &mut [f32]) {
        let Matrix { rows: width, cols, .. } = self.weight;
        let (rows, batch_len) = (self.x.len() / cols, batch_len::<D::Number>(cols));
        let staging = &mut staging[..rows.div_ceil(LANES) * batch_len];
        pool.tiles(staging, batch_len, [1, batch_len], |mut tile, scratch| {
            let batch = tile.rows().start;
            let x = &self.x[batch * LANES * cols..rows.min((batch + 1) * LANES) * cols];
            dispatch!(*level, simd => stage::<_, D::Number>(simd, x, cols, tile.row(batch), scratch));
        });

        // Long runs of weights stream best, but none is so long that the other threads wait for its end.
        let (tasks, pitch) = (2 * pool.threads(), self.weight.pitch());
        let shape = if rows <= FEW {
            [LANES, width.div_ceil(tasks).clamp((32 << 10) / pitch, (1 << 20) / pitch).max(1).next_multiple_of(LANES)]
        } else {
            let (bands, batches) = (width.div_ceil(BAND), rows.div_ceil(LANES));
            [LANES * batches.div_ceil((2 * tasks).div_ceil(bands)), BAND * (bands / tasks).min(16 / batches).max(1)]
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
        let (rows, cols, batch_len) = (y.rows(), y.cols(), batch_len::<D::Number>(self.weight.cols));
        let decoded = carve(&mut scratch, BAND * self.weight.cols.div_ceil(GROUP));
        let step = if rows.len() > FEW { BAND } else { cols.len() };
        for first_col in cols.clone().step_by(step) {
            let weights = self.weight.slice(first_col..cols.end.min(first_col + step));
            let (bias, at) = (self.bias.map(|bias| &bias[first_col..]), first_col - cols.start);
            let decoded = if rows.len() > FEW { band::decode::<S, D, B>(simd, weights, decoded) } else { &[] };
            for first_row in rows.clone().step_by(LANES) {
                let count = LANES.min(rows.end - first_row);
                let (scales, x) = staging[first_row / LANES * batch_len..][..batch_len].split_at(LANES);
                if count <= FEW {
                    dots::dot_products::<S, D, B>(simd, weights, cast_slice(x), count, |row, col, sum| {
                        y.row(first_row + row)[at + col] = sum * scales[row] + bias.map_or(0.0, |bias| bias[col]);
                    });
                    continue;
                }
                let next = (first_row == rows.start && first_col + step < cols.end).then_some(weights.bytes.as_ptr_range().end);
                let mut sums = [[0.0; BAND]; LANES];
                band::multiply::<S, D::Number, B>(simd, decoded, x, next, &mut sums);
                for (row, (sums, &scale)) in (first_row..).zip(sums.iter().zip(&scales[..count])) {
                    update(
                        simd,
                        &mut y.row(row)[at..][..weights.rows],
                        [sums, bias.unwrap_or(&[0.0; BAND])],
                        #[inline(always)]
                        |_, [sum, bias]| sum * scale + bias,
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
