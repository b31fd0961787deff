//! GEMM for several rows of `x`. A *panel* is a block of decoded weights, which many *strips* of rows of `x` are multiplied by.

use super::{
    DEPTH, Output,
    blocks::{Layout, PART},
    float_panel::{FloatPanel, Vector, WAYS},
    floats::GROUP,
    format::{Decoder, Format, Unpack},
    integers::{self, Activations, Unpacked},
};
use crate::cpu::{
    buffer::{carve, carved_bytes},
    element::Element,
    simd::{LANES, STRIP, dispatch, is_wide, prefetch},
    weights::Matrix,
};
use bytemuck::Pod;
use fearless_simd::{Level, f32x16, prelude::*};
use std::{array::from_fn, ops::Range};

/// The panels in a band: those that a strip of `x` is multiplied by while it is in the L1 cache.
pub const BAND: usize = 4;
/// The most rows of `x` in a tile.
pub const MAX_ROWS: usize = 43 * STRIP;

type IntegerPanel = [Unpacked; DEPTH / PART];

/// The scratch bytes that each thread needs.
pub fn scratch_bytes() -> usize {
    carved_bytes::<[Vector; BAND]>(MAX_ROWS) + carved_bytes::<FloatPanel>(BAND + 1)
}

/// A product in floats or in integers.
pub trait Kernel: Copy {
    /// Up to [`DEPTH`] columns of [`LANES`] rows of weights, with a row in each lane.
    type Panel: Pod;
    /// What a staged row of `x` is made of.
    type X: Pod;

    fn decode(self, level: Level, weights: Matrix, cols: Range<usize>, panel: &mut Self::Panel, scratch: &mut [u8]);

    /// How many prefetches [`Self::multiply`] issues for this many columns.
    fn fetches(self, cols: usize) -> usize;

    /// Adds the products over `cols`, which the panels hold.
    fn multiply<S: Simd, const R: usize, const P: usize>(
        self,
        sums: [[f32x16<S>; P]; R],
        x: [&[Self::X]; R],
        cols: Range<usize>,
        panels: &[Self::Panel; P],
        fetch: impl FnMut(),
    ) -> [[f32x16<S>; P]; R];
}

#[derive(Clone, Copy)]
pub struct Integers(pub Unpack, pub Layout);

impl Kernel for Integers {
    type Panel = IntegerPanel;
    type X = Activations;

    fn decode(self, level: Level, weights: Matrix, cols: Range<usize>, panel: &mut IntegerPanel, _: &mut [u8]) {
        self.0(level, weights, cols, panel);
    }

    fn fetches(self, cols: usize) -> usize {
        cols / (PART * self.1.group)
    }

    #[inline(always)]
    fn multiply<S: Simd, const R: usize, const P: usize>(
        self,
        sums: [[f32x16<S>; P]; R],
        x: [&[Activations]; R],
        cols: Range<usize>,
        panels: &[IntegerPanel; P],
        fetch: impl FnMut(),
    ) -> [[f32x16<S>; P]; R] {
        let (x, panels) = (from_fn(|r| &x[r][cols.start / PART..]), from_fn(|p| &panels[p][..cols.len() / PART]));
        match self.1 {
            Layout { group: 1, zero, .. } => integers::multiply::<S, R, P, 1>(sums, x, panels, zero == 0, fetch),
            Layout { zero, .. } => integers::multiply::<S, R, P, 2>(sums, x, panels, zero == 0, fetch),
        }
    }
}

#[derive(Clone, Copy)]
pub struct Floats(pub Decoder);

impl Kernel for Floats {
    type Panel = FloatPanel;
    type X = f32;

    fn decode(self, level: Level, weights: Matrix, cols: Range<usize>, panel: &mut FloatPanel, mut scratch: &mut [u8]) {
        match self.0 {
            Decoder::Floats(_, transpose) => transpose(level, weights, cols, panel),
            Decoder::Blocks(unpack, layout) => {
                let parts = carve::<Unpacked>(&mut scratch, cols.len().next_multiple_of(Format::of(weights.dtype).block) / PART);
                unpack(level, weights, cols, parts);
                dispatch!(level, simd => for (at, part) in parts.iter().enumerate() {
                    part.widen(simd, layout, #[inline(always)] |col, weights| panel.set(at * PART + col, *weights));
                });
            }
        }
    }

    fn fetches(self, cols: usize) -> usize {
        WAYS * cols.div_ceil(DEPTH)
    }

    #[inline(always)]
    fn multiply<S: Simd, const R: usize, const P: usize>(
        self,
        sums: [[f32x16<S>; P]; R],
        x: [&[f32]; R],
        cols: Range<usize>,
        panels: &[FloatPanel; P],
        mut fetch: impl FnMut(),
    ) -> [[f32x16<S>; P]; R] {
        let (simd, groups) = (sums[0][0].simd, cols.len().min(DEPTH) / GROUP);
        let x: [_; R] = from_fn(|r| &x[r][cols.start..].as_chunks::<GROUP>().0[..groups]);
        let zeros = [[f32x16::splat(simd, 0.0); P]; R];
        // The ways are added in a tree, as `reduce_sum` adds lanes. A sum of 2ⁿ ways waits at index n for its sibling.
        let mut tree = [zeros; 4];
        for (count, way) in [0, 4, 1, 5, 2, 6, 3, 7].into_iter().enumerate() {
            fetch();
            let mut partial = zeros;
            #[expect(clippy::needless_range_loop, reason = "it indexes each row of `x`")]
            for group in 0..groups {
                for at in 0..GROUP / WAYS {
                    for r in 0..R {
                        for p in 0..P {
                            let weights = f32::widen(simd, &panels[p].0[way % WAYS].columns[group * GROUP / WAYS + at]);
                            partial[r][p] = weights.mul_add(x[r][group][at * WAYS + way % WAYS], partial[r][p]);
                        }
                    }
                }
            }
            let height = count.trailing_ones() as usize;
            for sibling in &tree[..height] {
                partial = add(partial, sibling);
            }
            tree[height] = partial;
        }
        add(sums, &tree[3])
    }
}

#[inline(always)]
fn add<S: Simd, const R: usize, const P: usize>(mut a: [[f32x16<S>; P]; R], b: &[[f32x16<S>; P]; R]) -> [[f32x16<S>; P]; R] {
    for (a, &b) in a.as_flattened_mut().iter_mut().zip(b.as_flattened()) {
        *a += b;
    }
    a
}

/// Fills the output, whose columns are the rows of `weights`.
pub fn product<K: Kernel>(kernel: K, level: Level, weights: Matrix, y: &mut Output, mut scratch: &mut [u8]) {
    let (rows, padded) = (y.rows(), weights.cols.next_multiple_of(Format::of(weights.dtype).block));
    // With few rows, the panels that are multiplied together stay in the L1 cache.
    let together = dispatch!(level, simd => side_by_side(simd));
    let (band, strips) = (if rows.len() > 3 * STRIP { BAND } else { together }, rows.len().div_ceil(STRIP));
    let (sums, panels) = (carve::<[Vector; BAND]>(&mut scratch, rows.len()), carve::<K::Panel>(&mut scratch, band));
    let share = (together * LANES * weights.pitch()).div_ceil(strips * kernel.fetches(padded));
    for first in (0..weights.rows).step_by(band * LANES) {
        let firsts = (first..weights.rows.min(first + band * LANES)).step_by(LANES);
        // The next band's weights are fetched while this one is multiplied.
        let mut ahead = y.ahead(weights.bytes, weights.rows.min(first + band * LANES) * weights.pitch());
        for start in (0..padded).step_by(DEPTH) {
            for (first, panel) in firsts.clone().zip(&mut *panels) {
                let weights = weights.slice(first..weights.rows.min(first + LANES));
                kernel.decode(level, weights, start..weights.cols.min(start + DEPTH), panel, scratch);
            }
            // Whatever an unfilled panel gives is never stored.
            let (cols, panels) = (start..padded.min(start + DEPTH), &panels[..firsts.len().next_multiple_of(together)]);
            // Two strips of four rows beat a whole one and a short one.
            let height = if rows.len() <= 8 && rows.len() > STRIP { 4 } else { STRIP };
            for (top, sums) in rows.clone().step_by(height).zip(sums.chunks_mut(height)) {
                // The last row repeats to make a whole strip.
                let x = from_fn(|r| y.x.row((top + r).min(rows.end - 1)));
                let mut strip = Strip { kernel, x, cols: cols.clone(), panels, ahead: &mut ahead, share };
                match sums.len() {
                    ..=2 => dispatch!(level, simd => strip.multiply::<_, 2>(simd, sums)),
                    3 => dispatch!(level, simd => strip.multiply::<_, 3>(simd, sums)),
                    4 => dispatch!(level, simd => strip.multiply::<_, 4>(simd, sums)),
                    _ => dispatch!(level, simd => strip.multiply::<_, STRIP>(simd, sums)),
                }
            }
        }
        dispatch!(level, simd => for (row, sums) in rows.clone().zip(&*sums) {
            for (first, sum) in firsts.clone().zip(sums) {
                y.put(row, first, f32::widen(simd, sum));
            }
        });
    }
}

/// The panels that are multiplied together. Only AVX-512 has the registers for the sums of two.
#[inline(always)]
fn side_by_side<S: Simd>(_: S) -> usize {
    if is_wide::<S>() { 2 } else { 1 }
}

struct Strip<'a, K: Kernel> {
    kernel: K,
    x: [&'a [K::X]; STRIP],
    cols: Range<usize>,
    panels: &'a [K::Panel],
    /// The next bytes to fetch, and how many at a time.
    ahead: &'a mut *const u8,
    share: usize,
}

impl<K: Kernel> Strip<'_, K> {
    /// Adds the products of up to `R` rows to `sums`, which the first columns overwrite.
    #[inline(always)]
    fn multiply<S: Simd, const R: usize>(&mut self, simd: S, sums: &mut [[Vector; BAND]]) {
        if const { is_wide::<S>() } { self.add::<S, R, 2>(simd, sums) } else { self.add::<S, R, 1>(simd, sums) }
    }

    #[inline(always)]
    fn add<S: Simd, const R: usize, const P: usize>(&mut self, simd: S, sums: &mut [[Vector; BAND]]) {
        let (mut ahead, share) = (*self.ahead, self.share);
        for (at, panels) in self.panels.as_chunks::<P>().0.iter().enumerate().take(BAND / P) {
            let mut strip = [[f32x16::splat(simd, 0.0); P]; R];
            for (r, strip) in strip.iter_mut().enumerate() {
                if let Some(sums) = sums.get(r).filter(|_| self.cols.start > 0) {
                    for (p, sum) in strip.iter_mut().enumerate() {
                        *sum = f32::widen(simd, &sums[at * P + p]);
                    }
                }
            }
            strip = self.kernel.multiply(
                strip,
                from_fn(|r| self.x[r]),
                self.cols.clone(),
                panels,
                #[inline(always)]
                || {
                    prefetch(simd, ahead, share);
                    ahead = ahead.wrapping_add(share);
                },
            );
            for (r, strip) in strip.iter().enumerate() {
                if let Some(sums) = sums.get_mut(r) {
                    for (p, sum) in strip.iter().enumerate() {
                        sums[at * P + p] = **sum;
                    }
                }
            }
        }
        *self.ahead = ahead;
    }
}
