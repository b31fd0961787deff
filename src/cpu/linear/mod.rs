//! `y = weight · x + bias`, with the weights read where they lie.
//!
//! A few rows of `x` are multiplied straight from the stored weights (matvec). More rows go through decoded weights in
//! a [`panel`]. Both ways round the same sums in the same order, so a row's result does not depend on the other rows:
//! a sequence gets the same bits alone, in any batch, and however its prompt is cut.

mod blocks;
mod by_expert;
mod float_panel;
mod floats;
mod format;
mod grad;
mod grids;
mod integers;
mod job;
mod panel;

pub use by_expert::Stacked;
pub use grad::{LinearGrad, MatrixGrad};
pub use job::{first_weights, run_together};

use super::{
    buffer::{carve, carved_bytes},
    element::Element,
    pool::{Tile, Workers},
    simd::{LANES, dispatch},
    weights::Matrix,
};
use crate::graph::Math;
use blocks::PART;
use bytemuck::{Pod, cast_slice, cast_slice_mut};
use fearless_simd::{Level, f32x16, prelude::*};
use format::{Decoder, Format, MAX_BLOCK};
use integers::Activations;
use panel::{BAND, Floats, Integers, MAX_ROWS};
use std::ops::Range;

/// Columns that are decoded at a time. In floats, each such run is summed apart.
const DEPTH: usize = 2 * MAX_BLOCK;
/// The most rows of floats for which dot products beat a panel.
const MAX_MATVEC_ROWS: usize = 10;
/// The fewest bytes by which a prefetch leads the use of the weights.
const LOOKAHEAD: usize = 8192;

#[derive(Clone, Copy)]
pub struct Linear<'a> {
    pub x: &'a [f32],
    pub weight: Matrix<'a>,
    pub bias: Option<&'a [f32]>,
}

/// How rows of `x` are staged for a matrix, and which kernels multiply them.
#[derive(Clone, Copy)]
struct Product {
    level: Level,
    format: Format,
    integers: Option<Integers>,
    /// Up to this many rows are multiplied straight from the stored weights.
    few: usize,
    /// The columns, in whole blocks.
    padded: usize,
    /// As in [`Staged`].
    length: usize,
    pitch: usize,
}

/// The rows of `x`, packed for the kernels. Each is padded to whole blocks, and followed by its scale.
#[derive(Clone, Copy)]
struct Staged<'a> {
    words: &'a [f32],
    /// `length` is the words in a row's elements, and `pitch` the words from one row to the next.
    length: usize,
    pitch: usize,
}

/// A tile of `y`, with the scales and the bias that turn products into its elements.
struct Output<'a> {
    tile: Tile<'a, f32>,
    x: Staged<'a>,
    /// The bias, from the tile's first column on.
    bias: Option<&'a [f32]>,
    /// The address of the weights that the thread reads after this tile's, unless they follow those in memory.
    then: Option<usize>,
}

impl Linear<'_> {
    /// The scratch bytes that each thread needs, for rows of `cols` weights.
    pub fn scratch_bytes(cols: usize) -> usize {
        panel::scratch_bytes().max(carved_bytes::<i16>(cols.next_multiple_of(MAX_BLOCK)))
    }

    /// What `staging` must hold for an `x` of this shape.
    pub fn staging_bytes(rows: usize, cols: usize) -> usize {
        4 * rows * Staged::pitch(cols.next_multiple_of(MAX_BLOCK))
    }

    pub fn run(self, workers: &mut Workers, math: Math, staging: &mut [f32], y: &mut [f32]) {
        run_together(workers, math, staging, &mut [(self, y)], &[]);
    }
}

impl Product {
    fn new(level: Level, math: Math, weight: Matrix) -> Self {
        let format = Format::of(weight.dtype);
        let (integers, few) = match format.decoder {
            Decoder::Blocks(unpack, layout) if math == Math::Fast => {
                (Some(Integers(unpack, layout)), dispatch!(level, simd => integers::few(simd)))
            }
            Decoder::Blocks(..) => (None, 0),
            Decoder::Floats(..) => (None, MAX_MATVEC_ROWS),
        };
        let padded = weight.cols.next_multiple_of(format.block);
        let length = if integers.is_some() { padded / PART * size_of::<Activations>() / 4 } else { padded };
        Self { level, format, integers, few, padded, length, pitch: Staged::pitch(length) }
    }

    /// Whether both stage an input alike.
    fn stages_as(self, other: Self) -> bool {
        let layout = |product: Self| product.integers.map(|Integers(_, layout)| layout);
        (self.padded, layout(self)) == (other.padded, layout(other))
    }

    /// Fills a tile of the staged rows, of which `rows` will be multiplied by the same weights. `x` gives each one's values.
    fn stage<'a>(self, rows: usize, x: &dyn Fn(usize) -> &'a [f32], mut tile: Tile<f32>, mut scratch: &mut [u8]) {
        let numbers = carve(&mut scratch, self.padded);
        dispatch!(self.level, simd => for row in tile.rows() {
            let (x, (staged, scale)) = (x(row), tile.row(row).split_at_mut(self.length));
            scale[0] = match self.integers {
                Some(Integers(_, layout)) => integers::stage(simd, x, layout, rows <= self.few, numbers, cast_slice_mut(staged)),
                None => f32::narrow(simd, x, staged),
            };
        });
    }

    fn staged(self, words: &[f32]) -> Staged<'_> {
        Staged { words, length: self.length, pitch: self.pitch }
    }

    /// `rows` is what [`Self::stage`] was given.
    fn multiply(self, rows: usize, weights: Matrix, y: &mut Output, scratch: &mut [u8]) {
        match self.integers {
            _ if rows <= self.few => (self.format.direct)(self.level, weights, y),
            Some(integers) => panel::product(integers, self.level, weights, y, scratch),
            None => panel::product(Floats(self.format.decoder), self.level, weights, y, scratch),
        }
    }
}

/// How many bytes ahead of their use a tile's `weights` are prefetched, by a kernel that takes `rows` of them at a time.
#[inline(always)]
fn lookahead(weights: Matrix, rows: usize) -> usize {
    weights.bytes.len().min(LOOKAHEAD.next_multiple_of(rows * weights.pitch()))
}

impl<'a> Staged<'a> {
    /// The spare cache line also keeps rows out of each other's cache sets.
    fn pitch(length: usize) -> usize {
        length.next_multiple_of(LANES) + LANES
    }

    #[inline(always)]
    fn row<T: Pod>(self, row: usize) -> &'a [T] {
        cast_slice(&self.words[row * self.pitch..][..self.length])
    }

    #[inline(always)]
    fn scale(self, row: usize) -> f32 {
        self.words[row * self.pitch + self.length]
    }
}

impl Output<'_> {
    fn rows(&self) -> Range<usize> {
        self.tile.rows()
    }

    /// Where to prefetch a byte of the tile's `weights`. Those past the end stand for whatever the thread reads next.
    #[inline(always)]
    fn ahead(&self, weights: &[u8], offset: usize) -> *const u8 {
        match self.then.zip(offset.checked_sub(weights.len())) {
            Some((then, beyond)) => std::ptr::without_provenance(then + beyond),
            None => weights.as_ptr().wrapping_add(offset),
        }
    }

    /// Stores one product. `col` counts from the tile's first column.
    #[inline(always)]
    fn put_one(&mut self, row: usize, col: usize, product: f32) {
        self.tile.row(row)[col] = product * self.x.scale(row) + self.bias.map_or(0.0, |bias| bias[col]);
    }

    /// Stores the lanes that are within the tile, from `col` on.
    #[inline(always)]
    fn put<S: Simd>(&mut self, row: usize, col: usize, products: f32x16<S>) {
        let bias = self.bias.map_or(&[0.0; LANES][..], |bias| &bias[col..]);
        match self.tile.row(row)[col..].first_chunk_mut::<LANES>() {
            Some(y) => *y = *(products * self.x.scale(row) + f32x16::from_slice(products.simd, &bias[..LANES])),
            None => (col..self.tile.cols().len()).zip(*products).for_each(|(col, product)| self.put_one(row, col, product)),
        }
    }
}
