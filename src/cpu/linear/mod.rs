//! `y = weight · x + bias`, with the weights read where they lie.
//!
//! Rows of `x` are staged in batches of [`LANES`]. A batch of a few rows goes to [`dots`]. A fuller one is turned into a
//! panel, with a row in each lane, and goes to [`band`].

mod band;
mod decoder;
mod dots;
mod format;
mod grad;
mod product;

pub use grad::{LinearGrad, MatrixGrad};

use super::{
    Workers,
    buffer::{carve, carved},
    pool::Tile,
    simd::{LANES, dispatch, transpose},
    weights::Matrix,
};
use crate::{graph::Math, tensor::DType};
use band::{BAND, Band};
use bytemuck::{cast_slice, cast_slice_mut};
use dots::Results;
use fearless_simd::{Level, Simd};
use format::{Format, LONGEST};
use product::{GROUP, Product};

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
        carved::<f32>(BAND * cols.next_multiple_of(LONGEST))
    }

    /// What `staging` must hold for an `x` of this shape.
    pub fn staging_bytes(rows: usize, cols: usize) -> usize {
        4 * rows.div_ceil(LANES) * batch_len::<f32>(cols.next_multiple_of(LONGEST) / GROUP)
    }

    pub fn run(&self, workers: &mut Workers, math: Math, staging: &mut [f32], y: &mut [f32]) {
        // Only x86 multiplies pairs of 16-bit integers faster than floats. Elsewhere they just save decoding.
        let integers = math == Math::Fast && (cfg!(target_arch = "x86_64") || self.x.len() <= FEW * self.weight.cols);
        let format = Format::of(self.weight.dtype);
        let groups = self.weight.cols.next_multiple_of(format.block) / GROUP;
        match format.unpack {
            Some(unpack) if integers => self.run_as::<i16>(workers, groups, staging, y, unpack),
            _ => self.run_as::<f32>(workers, groups, staging, y, |level, weights, band| {
                (format.widen)(level, weights, 0..weights.cols, cast_slice_mut(band), [groups * GROUP / LANES, 1]);
            }),
        }
    }

    /// A padded row has `groups` groups, and `decode` fills a band with such rows.
    fn run_as<N: Product>(
        &self,
        Workers { level, pool }: &mut Workers,
        groups: usize,
        staging: &mut [f32],
        y: &mut [f32],
        decode: impl Fn(Level, Matrix, &mut [N::Stored]) + Sync,
    ) {
        let Matrix { rows: width, cols, .. } = self.weight;
        let (rows, batch_len) = (self.x.len() / cols, batch_len::<N>(groups));
        let staging = &mut staging[..rows.div_ceil(LANES) * batch_len];
        pool.tiles(staging, batch_len, [1, batch_len], |mut tile, scratch| {
            let batch = tile.rows().start;
            let x = &self.x[batch * LANES * cols..rows.min((batch + 1) * LANES) * cols];
            dispatch!(*level, simd => stage::<_, N>(simd, x, cols, groups, tile.row(batch), scratch));
        });

        // Long runs of weights stream best, but none is so long that the other threads wait for its end.
        let (tasks, pitch) = (2 * pool.threads(), self.weight.pitch());
        let shape = if rows <= FEW {
            [LANES, width.div_ceil(tasks).clamp((32 << 10) / pitch, (1 << 20) / pitch).max(1).next_multiple_of(LANES)]
        } else {
            let (bands, batches) = (width.div_ceil(BAND), rows.div_ceil(LANES));
            [LANES * batches.div_ceil((2 * tasks).div_ceil(bands)), BAND * (bands / tasks).min(16 / batches).max(1)]
        };
        pool.tiles(y, width, shape, |tile, scratch| self.tile::<N>(*level, groups, staging, &decode, tile, scratch));
    }

    fn tile<N: Product>(
        &self,
        level: Level,
        groups: usize,
        staging: &[f32],
        decode: impl Fn(Level, Matrix, &mut [N::Stored]),
        mut y: Tile<f32>,
        mut scratch: &mut [u8],
    ) {
        let (rows, cols, batch_len, format) = (y.rows(), y.cols(), batch_len::<N>(groups), Format::of(self.weight.dtype));
        // Packed weights meet floats only once they are decoded.
        let widened = format.unpack.is_some() && size_of::<N>() == size_of::<f32>();
        let banded = widened || rows.len() > FEW;
        let (decoded, step) = (carve(&mut scratch, BAND * groups), if banded { BAND } else { cols.len() });
        let part = |first: usize| self.weight.slice(cols.end.min(first)..cols.end.min(first + step));
        for first_col in cols.clone().step_by(step) {
            let (weights, bias, at) = (part(first_col), self.bias.map(|bias| &bias[first_col..]), first_col - cols.start);
            let decoded = &mut decoded[..if banded { weights.rows * groups } else { 0 }];
            if banded {
                decode(level, weights, decoded);
            }
            for first_row in rows.clone().step_by(LANES) {
                let (scales, x) = staging[first_row / LANES * batch_len..][..batch_len].split_at(LANES);
                let scales = &scales[..LANES.min(rows.end - first_row)];
                let results = Results { y: &mut y, first: [first_row, at], scales, bias };
                if scales.len() > FEW {
                    let next = if first_row == rows.start { part(first_col + step).bytes } else { &[] };
                    let band = Band::<N> { weights: decoded, groups, scaling: format.scaling };
                    dispatch!(level, simd => band.multiply(simd, x, next, results));
                } else if widened {
                    (Format::of(DType::F32).dots)(level, Matrix::of_floats(cast_slice(decoded), groups * GROUP), x, results);
                } else {
                    (format.dots)(level, weights, x, results);
                }
            }
        }
    }
}

/// The 32-bit words of a staged batch: a scale for each row, then the rows.
fn batch_len<N: Product>(groups: usize) -> usize {
    LANES * (1 + N::words(groups))
}

#[inline(always)]
fn stage<S: Simd, N: Product>(simd: S, x: &[f32], cols: usize, groups: usize, batch: &mut [f32], mut scratch: &mut [u8]) {
    let (scales, numbers) = batch.split_at_mut(LANES);
    let words = N::words(groups);
    let (rows, panel) = if x.len() > FEW * cols { (carve(&mut scratch, numbers.len()), Some(numbers)) } else { (numbers, None) };
    for ((x, row), scale) in x.chunks(cols).zip(rows.chunks_mut(words)).zip(scales) {
        *scale = N::stage(simd, x, groups, row);
    }
    if let Some(panel) = panel {
        rows[x.len() / cols * words..].fill(0.0);
        transpose(simd, rows, words, panel);
    }
}
