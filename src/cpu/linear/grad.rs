//! The two gradients of a linear layer. Both are `y += a · b`, where a vector's lanes lie along a row of `b`.

use super::format::{Format, MAX_BLOCK};
use crate::cpu::{
    buffer::{carve, carved_bytes},
    pool::{Tile, Workers},
    simd::{LANES, STRIP, dispatch, multiply, prefetch, transpose, update},
    weights::Matrix,
};
use fearless_simd::{f32x16, prelude::*};

/// Rows of `b` that are decoded at a time. Each such block is summed apart.
const DEPTH: usize = 256;
/// Columns of `b` that are decoded at a time, unless its type's blocks are longer.
const SPAN: usize = 128;
/// The rows of `a` that are multiplied by one panel of `b` before the next panel.
const BLOCK: usize = 8 * STRIP;
/// Columns of `dy` that are transposed at a time.
const TRANSPOSED_COLS: usize = 1536;

/// `dx = dy · weight`
pub struct LinearGrad<'a> {
    pub dy: &'a [f32],
    pub weight: Matrix<'a>,
}

/// `gradient += dyᵀ · x`
pub struct MatrixGrad<'a> {
    pub dy: &'a [f32],
    pub x: Matrix<'a>,
}

impl LinearGrad<'_> {
    /// The scratch bytes that each thread needs, for either gradient.
    pub fn scratch_bytes() -> usize {
        carved_bytes::<f32>(DEPTH * MAX_BLOCK)
    }

    pub fn run(&self, workers: &mut Workers, dx: &mut [f32]) {
        dx.fill(0.0);
        add_product(workers, self.dy, self.weight, dx);
    }
}

impl MatrixGrad<'_> {
    /// What `staging` must hold for a `dy` of this shape.
    pub fn staging_bytes(rows: usize, width: usize) -> usize {
        4 * rows * width.min(TRANSPOSED_COLS)
    }

    pub fn run(&self, workers: &mut Workers, staging: &mut [f32], gradient: &mut [f32]) {
        let Matrix { rows, cols, .. } = self.x;
        let width = self.dy.len() / rows;
        for (first, gradient) in (0..).step_by(TRANSPOSED_COLS).zip(gradient.chunks_mut(TRANSPOSED_COLS * cols)) {
            let (transposed, level) = (&mut staging[..gradient.len() / cols * rows], workers.level);
            workers.pool.tiles(transposed, rows, [8 * LANES, DEPTH], |tile, _| {
                dispatch!(level, simd => transpose_tile(simd, &self.dy[first..], width, tile));
            });
            add_product(workers, transposed, self.x, gradient);
        }
    }
}

/// Fills a tile of the transpose of `from`, whose rows are `pitch` apart.
#[inline(always)]
fn transpose_tile<S: Simd>(simd: S, from: &[f32], pitch: usize, mut to: Tile<f32>) {
    let (rows, cols) = (to.rows(), to.cols());
    let (mut square, mut transposed) = ([[0.0; LANES]; LANES], [[0.0; LANES]; LANES]);
    for col in cols.clone().step_by(LANES) {
        for row in rows.clone().step_by(LANES) {
            let (down, across) = (LANES.min(rows.end - row), LANES.min(cols.end - col));
            for (at, line) in square[..across].iter_mut().enumerate() {
                copy_lanes(&from[(col + at) * pitch + row..], line, down);
            }
            transpose(simd, square.as_flattened(), LANES, transposed.as_flattened_mut());
            for (at, line) in transposed[..down].iter().enumerate() {
                copy_lanes(line, &mut to.row(row + at)[col - cols.start..], across);
            }
        }
    }
}

/// A copy of a known length needs no call.
#[inline(always)]
fn copy_lanes(from: &[f32], to: &mut [f32], count: usize) {
    if count == LANES { to[..LANES].copy_from_slice(&from[..LANES]) } else { to[..count].copy_from_slice(&from[..count]) }
}

fn add_product(Workers { level, pool }: &mut Workers, a: &[f32], b: Matrix, y: &mut [f32]) {
    // Each tile decodes its own columns of `b`, so rows are split only as far as the threads need.
    let span = SPAN.max(b.dtype.block());
    let parts = (3 * pool.threads()).div_ceil(b.cols.div_ceil(span));
    let rows = (y.len() / b.cols).div_ceil(parts).next_multiple_of(BLOCK);
    pool.tiles(y, b.cols, [rows, span], |tile, scratch| dispatch!(*level, simd => add_tile(simd, a, b, tile, scratch)));
}

#[inline(always)]
fn add_tile<S: Simd>(simd: S, a: &[f32], b: Matrix, mut y: Tile<f32>, mut scratch: &mut [u8]) {
    let (rows, cols) = (y.rows(), y.cols());
    let format = Format::of(b.dtype);
    let panels = carve::<[[f32; LANES]; DEPTH]>(&mut scratch, cols.len().next_multiple_of(format.block) / LANES);
    for first in (0..b.rows).step_by(DEPTH) {
        let depth = DEPTH.min(b.rows - first);
        format.widen(simd.level(), b.slice(first..first + depth), cols.clone(), panels.as_flattened_mut(), [1, DEPTH]);
        // A panel stays in the L1 cache while a block of rows is multiplied by it.
        let places = rows.clone().step_by(BLOCK).flat_map(|block| (0..cols.len().div_ceil(LANES)).map(move |at| (block, at)));
        for (block, at) in places {
            let (panel, part) = (&panels[at], at * LANES..cols.len().min((at + 1) * LANES));
            for top in (block..rows.end.min(block + BLOCK)).step_by(STRIP) {
                // The last row repeats to make a whole strip.
                let strip: [_; STRIP] = std::array::from_fn(|r| &a[(top + r).min(rows.end - 1) * b.rows + first..]);
                let strip_rows = top..rows.end.min(top + STRIP);
                for row in strip_rows.clone() {
                    prefetch(simd, y.row(row)[part.start..].as_ptr().cast(), 1);
                }
                let sums = multiply(
                    [f32x16::splat(simd, 0.0); STRIP],
                    strip,
                    depth,
                    #[inline(always)]
                    |k| f32x16::load_array_ref(simd, &panel[k]),
                );
                for (row, sum) in strip_rows.clone().zip(sums) {
                    update(
                        simd,
                        &mut y.row(row)[part.clone()],
                        [],
                        #[inline(always)]
                        |y, []| y + sum,
                    );
                }
            }
        }
    }
}
