//! What a matrix's inputs say about its rounding, as in GPTQ (Frantar et al., 2022).
//!
//! An error `e` in a row of weights changes the output by `e·x`, whose mean square is `eᵀHe` with `H = Σ xxᵀ`. Where inputs
//! are correlated, one weight can therefore make up for the rounding of another.

use super::search::{LANES, Lanes};
use fearless_simd::{Level, dispatch, f32x16, prelude::*};
use rayon::prelude::*;
use std::ops::Range;

/// The most columns whose correlations are kept together. With a limit, memory and time grow with the width, not its square.
const MAX_SPAN: usize = 1024;
/// Each column's sum of squares grows by this share of itself and of a typical one. It keeps a short text from being trusted
/// about correlations that are chance, and about inputs that it happened not to use.
const DAMPING: f32 = 0.01;

/// `Σ xxᵀ` over a matrix's inputs, in blocks along the diagonal.
pub struct Hessian(Vec<Span>);

struct Span {
    cols: Range<usize>,
    /// The lower triangle in square tiles, a row of tiles after another.
    tiles: Vec<[Lanes; LANES]>,
}

/// A [`Hessian`] as `U D Uᵀ`, so that `eᵀHe = Σₖ Dₖ (eₖ + Σⱼ Uⱼₖ eⱼ)²`, where j is rounded before k.
pub struct Feedback {
    /// For each span, its columns in the order that they are rounded, each with its `Uⱼₖ`.
    pub(super) spans: Vec<Vec<(usize, Vec<f32>)>>,
    /// D, by column, with 1 as the largest.
    pub(super) importance: Vec<f32>,
}

impl Hessian {
    pub fn new(cols: usize) -> Self {
        let width = cols.div_ceil(cols.div_ceil(MAX_SPAN)).next_multiple_of(LANES);
        let span = |first: usize| {
            let cols = first..cols.min(first + width);
            Span { tiles: vec![Default::default(); triangle(cols.len().div_ceil(LANES))], cols }
        };
        Self((0..cols).step_by(width).map(span).collect())
    }

    /// Adds inputs, which are rows of the matrix's width.
    pub fn add(&mut self, x: &[f32]) {
        let (cols, level) = (self.0.last().map_or(1, |span| span.cols.end), Level::new());
        self.0.par_iter_mut().for_each(|span| {
            let panel = |first: usize| {
                let lanes =
                    |row: &[f32]| std::array::from_fn(|lane| row[..span.cols.end].get(first + lane).copied().unwrap_or(0.0));
                Vec::<Lanes>::from_iter(x.chunks(cols).map(lanes))
            };
            let panels = Vec::from_iter(span.cols.clone().step_by(LANES).map(panel));
            let places = Vec::from_iter((0..panels.len()).flat_map(|down| (0..=down).map(move |across| (down, across))));
            span.tiles.par_iter_mut().zip(places).for_each(|(tile, (down, across))| {
                dispatch!(level, simd => add_products(simd, &panels[down], &panels[across], tile));
            });
        });
    }

    /// `None` if the inputs were all zero, or not finite.
    pub fn factor(self) -> Option<Feedback> {
        let mut squares = Vec::from_iter(self.0.iter().flat_map(|span| (0..span.cols.len()).map(|at| span.get(at, at))));
        squares.retain(|&square| square != 0.0);
        squares.sort_by(f32::total_cmp);
        // A few channels can be thousands of times larger than the rest, so the mean is not typical.
        let typical = *squares.get(squares.len() / 2).filter(|_| squares.iter().all(|square| square.is_finite()))?;
        let mut importance = vec![0.0; self.0.last()?.cols.end];
        let mut spans = Vec::from_par_iter(self.0.into_par_iter().map(|span| span.factor(typical)));
        for (col, row) in spans.iter_mut().flatten() {
            importance[*col] = row.pop()?;
        }
        let largest = importance.iter().copied().fold(0.0, f32::max);
        importance.iter_mut().for_each(|importance| *importance /= largest);
        Some(Feedback { spans, importance })
    }
}

impl Span {
    fn get(&self, a: usize, b: usize) -> f32 {
        let (row, col) = (a.max(b), a.min(b));
        self.tiles[triangle(row / LANES) + col / LANES][row % LANES][col % LANES]
    }

    /// Each column with its `Uⱼₖ`, and then its `Dₖ`. The largest inputs are rounded first, while most others can make up for them.
    fn factor(self, typical: f32) -> Vec<(usize, Vec<f32>)> {
        let mut order = Vec::from_iter(0..self.cols.len());
        order.sort_by(|&a, &b| self.get(b, b).total_cmp(&self.get(a, a)));
        let row = |k: usize| Vec::from_iter(order[..=k].iter().map(|&j| self.get(order[k], j) / typical));
        let mut rows = Vec::from_iter((0..order.len()).map(row));
        rows.iter_mut().enumerate().for_each(|(k, row)| row[k] += DAMPING * (row[k] + 1.0));
        for k in (0..rows.len()).rev() {
            let (earlier, [last, ..]) = rows.split_at_mut(k) else { unreachable!("row {k} exists") };
            for (j, row) in earlier.iter_mut().enumerate() {
                let share = last[j] / last[k];
                row.iter_mut().zip(&*last).for_each(|(entry, last)| *entry -= share * last);
            }
            let pivot = last[k];
            last[..k].iter_mut().for_each(|entry| *entry /= pivot);
        }
        order.iter().map(|col| self.cols.start + col).zip(rows).collect()
    }
}

fn triangle(side: usize) -> usize {
    side * (side + 1) / 2
}

/// `tile += leftᵀ · right`
#[inline(always)]
fn add_products<S: Simd>(simd: S, left: &[Lanes], right: &[Lanes], tile: &mut [Lanes; LANES]) {
    for (quad, rows) in tile.as_chunks_mut::<4>().0.iter_mut().enumerate() {
        let mut sums = [f32x16::splat(simd, 0.0); 4];
        for (left, &right) in left.iter().zip(right) {
            for (sum, &left) in sums.iter_mut().zip(&left.as_chunks::<4>().0[quad]) {
                *sum = f32x16::simd_from(simd, right).mul_add(left, *sum);
            }
        }
        for (row, sum) in rows.iter_mut().zip(sums) {
            *row = *(sum + f32x16::simd_from(simd, *row));
        }
    }
}
