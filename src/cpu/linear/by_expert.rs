//! The three products of a linear op whose matrix depends on the row, on the kernels of a plain one.
//!
//! The pairs of a token and an expert are sorted by expert, so that each expert's matrix is read once.

use super::{BAND, Linear, LinearGrad, MAX_ROWS, MatrixGrad, Output, Product};
use crate::{
    cpu::{
        buffer::{carve, carved_bytes},
        pool::Workers,
        simd::{LANES, STRIP},
        weights::Matrix,
    },
    graph::Math,
};
use bytemuck::cast_slice_mut;
use std::ops::Range;

/// The shape of the product.
#[derive(Clone, Copy)]
pub struct Stacked {
    pub experts: usize,
    /// The rows and the columns of one expert's matrix.
    pub out: usize,
    pub cols: usize,
}

/// A step's pairs, grouped by expert.
pub struct Groups<'a> {
    shape: Stacked,
    choice: &'a [f32],
    /// The pair at each place of the sorted order, and each pair's place.
    pairs: &'a [usize],
    places: &'a [usize],
    /// The first place of each expert, and then the number of pairs.
    starts: &'a [usize],
    /// What is left of the staging memory.
    staging: &'a mut [u8],
}

impl Stacked {
    /// What `staging` must hold for any of the products. No expert has more pairs than there are `tokens`.
    pub fn staging_bytes(self, tokens: usize, pairs: usize) -> usize {
        let Self { experts, out, cols } = self;
        let lists = 2 * carved_bytes::<usize>(pairs) + carved_bytes::<usize>(experts + 1) + carved_bytes::<usize>(pairs + 1);
        let forward = carved_bytes::<f32>(pairs * out) + Linear::staging_bytes(pairs, cols);
        let gathered = carved_bytes::<f32>(tokens * out) + carved_bytes::<f32>(tokens * cols);
        lists + forward.max(gathered + MatrixGrad::staging_bytes(tokens, out))
    }

    /// `choice` has each pair's expert.
    pub fn group<'a>(self, choice: &'a [f32], mut staging: &'a mut [u8]) -> Groups<'a> {
        let [pairs, places, starts] =
            [choice.len(), choice.len(), self.experts + 1].map(|count| carve::<usize>(&mut staging, count));
        starts.fill(0);
        choice.iter().for_each(|&expert| starts[expert as usize] += 1);
        for expert in 0..self.experts {
            starts[expert + 1] += starts[expert];
        }
        // Each group fills from its end, which leaves its start in `starts`.
        for (pair, &expert) in choice.iter().enumerate().rev() {
            starts[expert as usize] -= 1;
            places[pair] = starts[expert as usize];
            pairs[places[pair]] = pair;
        }
        Groups { shape: self, choice, pairs, places, starts, staging }
    }

    /// The product with one expert's part of a stacked matrix and bias.
    pub fn of_expert<'a>(self, expert: usize, Linear { x, weight, bias }: Linear<'a>) -> Linear<'a> {
        Linear { x, weight: weight.slice(self.rows_of(expert)), bias: bias.map(|bias| &bias[self.rows_of(expert)]) }
    }

    fn rows_of(self, expert: usize) -> Range<usize> {
        expert * self.out..(expert + 1) * self.out
    }
}

impl Groups<'_> {
    /// `y = weight[expert] · x + bias[expert]`. All the experts share one pass over the threads.
    pub fn linear(
        mut self,
        Workers { level, pool }: &mut Workers,
        math: Math,
        Linear { x, weight, bias }: Linear,
        y: &mut [f32],
    ) {
        let (Self { shape, choice, pairs, places, .. }, product) = (&self, Product::new(*level, math, weight));
        let (shape @ Stacked { out, cols, .. }, choice, pairs, places) = (*shape, *choice, *pairs, *places);
        // A tile's rows are one expert's, and no more than a panel takes.
        let (cuts, mut bands) = (carve::<usize>(&mut self.staging, pairs.len() + 1), 0);
        for (_, group) in groups(self.starts) {
            let rows = group.len().div_ceil(group.len().div_ceil(MAX_ROWS)).next_multiple_of(STRIP);
            for start in group.step_by(rows) {
                (cuts[bands], bands) = (start, bands + 1);
            }
        }
        cuts[bands] = pairs.len();
        let (cuts, sorted) = (&cuts[..=bands], carve::<f32>(&mut self.staging, y.len()));
        let (staged, shared) = (carve::<f32>(&mut self.staging, pairs.len() * product.pitch), pairs.len() / (x.len() / cols));
        pool.bands(staged, product.pitch, cuts, product.pitch, |tile, scratch| {
            product.stage(tile.rows().len(), &|place| &x[pairs[place] / shared * cols..][..cols], tile, scratch);
        });

        // Long runs of weights stream best, but none is so long that the other threads wait for its end.
        let wanted = out.div_ceil((4 * pool.threads()).div_ceil(bands));
        let run = wanted.clamp((32 << 10) / weight.pitch(), (1 << 20) / weight.pitch()).max(1).next_multiple_of(BAND * LANES);
        let x = product.staged(staged);
        pool.bands(sorted, out, cuts, run, |tile, scratch| {
            let first = shape.rows_of(choice[pairs[tile.rows().start]] as usize).start;
            let (rows, channels) = (tile.rows().len(), first + tile.cols().start..first + tile.cols().end);
            let bias = bias.map(|bias| &bias[channels.clone()]);
            product.multiply(rows, weight.slice(channels), &mut Output { tile, x, bias, then: None }, scratch);
        });
        pool.rows(y, out, |mut tile, _| {
            tile.rows().for_each(|pair| tile.row(pair).copy_from_slice(&sorted[places[pair] * out..][..out]));
        });
    }

    /// `dx = dy · weight[expert]`
    pub fn linear_grad(self, workers: &mut Workers, LinearGrad { dy, weight }: LinearGrad, dx: &mut [f32]) {
        let Stacked { out, cols, .. } = self.shape;
        for (expert, group) in groups(self.starts) {
            let (pairs, mut staging) = (&self.pairs[group], &mut *self.staging);
            let (dy, found) = (gather(dy, out, pairs, 1, &mut staging), carve::<f32>(&mut staging, pairs.len() * cols));
            LinearGrad { dy, weight: weight.slice(self.shape.rows_of(expert)) }.run(workers, found);
            pairs.iter().zip(found.chunks(cols)).for_each(|(pair, row)| dx[pair * cols..][..cols].copy_from_slice(row));
        }
    }

    /// `gradient[expert] += dyᵀ · x`
    pub fn matrix_grad(self, workers: &mut Workers, dy: &[f32], x: &[f32], gradient: &mut [f32]) {
        let Stacked { out, cols, .. } = self.shape;
        let shared = self.pairs.len() / (x.len() / cols);
        for (expert, group) in groups(self.starts) {
            let (pairs, mut staging) = (&self.pairs[group], &mut *self.staging);
            let (dy, x) = (gather(dy, out, pairs, 1, &mut staging), gather(x, cols, pairs, shared, &mut staging));
            let gradient = &mut gradient[expert * out * cols..][..out * cols];
            MatrixGrad { dy, x: Matrix::of_floats(x, cols) }.run(workers, cast_slice_mut(staging), gradient);
        }
    }
}

/// Each expert that has pairs, with their places.
fn groups(starts: &[usize]) -> impl Iterator<Item = (usize, Range<usize>)> {
    starts.windows(2).map(|ends| ends[0]..ends[1]).enumerate().filter(|(_, group)| !group.is_empty())
}

/// Copies the rows of these pairs side by side. Each row of `values` serves `shared` pairs.
fn gather<'a>(values: &[f32], width: usize, pairs: &[usize], shared: usize, staging: &mut &'a mut [u8]) -> &'a [f32] {
    let rows = carve::<f32>(staging, pairs.len() * width);
    rows.chunks_mut(width).zip(pairs).for_each(|(row, pair)| row.copy_from_slice(&values[pair / shared * width..][..width]));
    rows
}
