//! The causal convolution and its gradients. A thread takes some channels of one sequence.

use super::block::Vector;
use crate::{
    cpu::{
        activation::{activate, slope},
        buffer::{carve, carved_bytes},
        pool::{Tile, Workers},
        simd::{LANES, dispatch, load, store},
    },
    graph::{Activation, Conv, ConvKind},
};
use bytemuck::cast_slice_mut;
use fearless_simd::{f32x16, prelude::*};
use std::ops::Range;

/// The channels in a thread's tile.
const COLUMNS: usize = 16 * LANES;

/// A convolution over consecutive rows of one sequence.
#[derive(Clone, Copy)]
pub struct Convolution<'a> {
    pub conv: Conv,
    pub weight: &'a [f32],
    pub x: &'a [f32],
}

/// What is made for each row.
#[derive(Clone, Copy)]
pub enum Output<'a> {
    Forward,
    SumGrad { dy: &'a [f32] },
    InputGrad { dy: &'a [f32], dsum: &'a [f32] },
}

/// One vector of channels.
struct Lanes<'a, S> {
    simd: S,
    of: &'a Convolution<'a>,
    channels: Range<usize>,
    taps: &'a [Vector],
    /// The inputs before the first row, oldest first. With none, they are zeros.
    state: &'a [Vector],
}

impl Convolution<'_> {
    /// For each vector of channels, its latest inputs.
    pub fn state_floats(conv: Conv) -> usize {
        conv.channels.next_multiple_of(LANES) * (conv.taps - 1)
    }

    pub fn scratch_bytes(conv: Conv) -> usize {
        carved_bytes::<f32>(COLUMNS * conv.taps)
    }

    /// `state` is empty in training.
    pub fn run(&self, Workers { level, pool }: &mut Workers, output: Output, state: &mut [f32], y: &mut [f32]) {
        let Conv { channels, taps, .. } = self.conv;
        // A gated convolution's b, c and u count as rows of their own, so that a tile has the same channels of each.
        pool.columns(y, [channels, COLUMNS], (state, COLUMNS * (taps - 1)), |tile, state, scratch| {
            dispatch!(*level, simd => self.tile(simd, output, tile, cast_slice_mut(state), scratch));
        });
    }

    /// Adds `Σₜ dsum[t, c] · input[t − taps + 1 + j, c]` to `gradient[c, j]`.
    pub fn add_taps_grad(&self, Workers { level, pool }: &mut Workers, dsum: &[f32], gradient: &mut [f32]) {
        let Conv { channels, taps, .. } = self.conv;
        pool.tiles(gradient, taps, [COLUMNS, taps], |mut tile, mut scratch| {
            let (cols, sums) = (tile.rows(), carve::<Vector>(&mut scratch, COLUMNS / LANES * taps));
            sums.fill([0.0; LANES]);
            dispatch!(*level, simd => for row in 0..self.rows() {
                for (vector, sums) in vectors(cols.clone()).zip(sums.chunks_mut(taps)) {
                    let lanes = Lanes { simd, of: self, channels: vector, taps: &[], state: &[] };
                    let dsum = lanes.load(dsum, row * channels);
                    for (tap, sum) in sums.iter_mut().enumerate() {
                        *sum = *lanes.input(row + tap).mul_add(dsum, *sum);
                    }
                }
            });
            for (at, channel) in cols.enumerate() {
                tile.row(channel).iter_mut().zip(&sums[at / LANES * taps..]).for_each(|(sum, terms)| *sum += terms[at % LANES]);
            }
        });
    }

    fn rows(&self) -> usize {
        self.x.len() / (self.conv.channels * self.conv.kind.parts())
    }

    #[inline(always)]
    fn tile<S: Simd>(&self, simd: S, output: Output, mut y: Tile<f32>, state: &mut [Vector], mut scratch: &mut [u8]) {
        let (count, cols, rows) = (self.conv.taps, y.cols(), self.rows());
        let taps = carve::<Vector>(&mut scratch, cols.len().div_ceil(LANES) * count);
        taps[(cols.len() - 1) / LANES * count..].fill([0.0; LANES]);
        for (at, weights) in self.weight[cols.start * count..cols.end * count].chunks_exact(count).enumerate() {
            taps[at / LANES * count..].iter_mut().zip(weights).for_each(|(tap, &weight)| tap[at % LANES] = weight);
        }
        for row in 0..rows {
            for (index, channels) in vectors(cols.clone()).enumerate() {
                let state = state.get(index * (count - 1)..).unwrap_or_default();
                Lanes { simd, of: self, channels, taps: &taps[index * count..][..count], state }.row(output, row, &mut y);
            }
        }
        for (channels, state) in vectors(cols).zip(state.chunks_mut(count - 1)) {
            // Each entry comes from a later one, or from the rows.
            for at in 0..state.len() {
                state[at] = *Lanes { simd, of: self, channels: channels.clone(), taps: &[], state }.input(rows + at);
            }
        }
    }
}

#[inline(always)]
fn vectors(channels: Range<usize>) -> impl Iterator<Item = Range<usize>> {
    channels.clone().step_by(LANES).map(move |first| first..channels.end.min(first + LANES))
}

impl<S: Simd> Lanes<'_, S> {
    #[inline(always)]
    fn load(&self, values: &[f32], row_start: usize) -> f32x16<S> {
        load(self.simd, &values[row_start + self.channels.start..row_start + self.channels.end])
    }

    /// b, c or u, which are parts 0 to 2.
    #[inline(always)]
    fn x(&self, row: usize, part: usize) -> f32x16<S> {
        self.load(self.of.x, (row * self.of.conv.kind.parts() + part) * self.of.conv.channels)
    }

    /// `at` counts from the oldest input of the state.
    #[inline(always)]
    fn input(&self, at: usize) -> f32x16<S> {
        match at.checked_sub(self.of.conv.taps - 1) {
            None => self.state.get(at).copied().unwrap_or_default().simd_into(self.simd),
            Some(row) if self.of.conv.kind == ConvKind::Gated => self.x(row, 0) * self.x(row, 2),
            Some(row) => self.x(row, 0),
        }
    }

    #[inline(always)]
    fn sum(&self, row: usize) -> f32x16<S> {
        let mut sum = f32x16::splat(self.simd, 0.0);
        for (tap, &weights) in self.taps.iter().enumerate() {
            sum = self.input(row + tap).mul_add(weights, sum);
        }
        sum
    }

    #[inline(always)]
    fn input_grad(&self, dsum: &[f32], row: usize) -> f32x16<S> {
        let (mut sum, width) = (f32x16::splat(self.simd, 0.0), self.of.conv.channels);
        for (later, &weights) in (row..).zip(self.taps.iter().rev()).take_while(|(later, _)| later * width < dsum.len()) {
            sum = self.load(dsum, later * width).mul_add(weights, sum);
        }
        sum
    }

    #[inline(always)]
    fn row(&self, output: Output, row: usize, y: &mut Tile<f32>) {
        let (start, silu) = (row * self.of.conv.channels, Activation::Silu.formula());
        let at = self.channels.start - y.cols().start;
        let result = match (output, self.of.conv.kind) {
            (Output::Forward, ConvKind::Silu) => activate(self.sum(row), silu),
            (Output::Forward, ConvKind::Gated) => self.sum(row) * self.x(row, 1),
            (Output::SumGrad { dy }, ConvKind::Silu) => self.load(dy, start) * slope(self.sum(row), silu),
            (Output::SumGrad { dy }, ConvKind::Gated) => self.load(dy, start) * self.x(row, 1),
            (Output::InputGrad { dsum, .. }, ConvKind::Silu) => self.input_grad(dsum, row),
            (Output::InputGrad { dy, dsum }, ConvKind::Gated) => {
                let (product, dc) = (self.input_grad(dsum, row), self.load(dy, start) * self.sum(row));
                for (part, dx) in [product * self.x(row, 2), dc, product * self.x(row, 0)].into_iter().enumerate() {
                    store(dx, &mut y.row(3 * row + part)[at..]);
                }
                return;
            }
        };
        store(result, &mut y.row(row)[at..]);
    }
}
