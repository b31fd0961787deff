//! Causal attention over the paged cache.
//!
//! Queries that share a key/value head go through it in strips, so each key and value is loaded once for all of a strip.

use super::{
    Workers,
    buffer::{carve, carved},
    cache::{Cache, Head},
    number::Number,
    pool::Tile,
    simd::{LANES, STRIP, bounds, dispatch, exp, multiply, prefetch},
};
use crate::graph::{Heads, PAGE, Step};
use fearless_simd::{f32x16, prelude::*};
use std::ops::Range;

pub struct Attention<'a> {
    pub step: &'a Step,
    pub heads: Heads,
    pub q: &'a [f32],
    pub k: &'a [f32],
    pub v: &'a [f32],
}

#[derive(Clone, Copy, Default)]
struct Query {
    row: usize,
    head: usize,
    /// The positions that it sees.
    length: usize,
}

impl Attention<'_> {
    /// What each thread needs for sequences of up to `cells` tokens.
    pub fn scratch_bytes(heads: Heads, cells: usize) -> usize {
        carved::<f32>(STRIP * cells.next_multiple_of(PAGE)).max(Cache::scratch_bytes(heads))
    }

    /// `N` is the type of the cache.
    pub fn run<N: Number>(&self, workers: &mut Workers, cache: &mut Cache, y: &mut [f32]) {
        cache.store::<N>(workers, self.step, self.k, self.v);
        let (Workers { level, pool }, heads) = (workers, self.heads);
        // A group is split only if threads would idle otherwise. No sum depends on which queries share a strip.
        let together = if self.step.tokens.len().div_ceil(STRIP) * heads.kv < pool.threads() { 1 } else { heads.group() };
        pool.tiles(y, heads.query * heads.size, [STRIP, together * heads.size], |tile, scratch| {
            dispatch!(*level, simd => self.tile::<_, N>(simd, cache, tile, scratch));
        });
    }

    #[inline(always)]
    fn tile<S: Simd, N: Number>(&self, simd: S, cache: &Cache, mut y: Tile<f32>, scratch: &mut [u8]) {
        let (rows, heads) = (y.rows(), y.cols().start / self.heads.size..y.cols().end / self.heads.size);
        let cache = cache.head::<N>(heads.start / self.heads.group());
        let spans = &self.step.spans[self.step.spans.partition_point(|span| span.rows.end <= rows.start)..];
        for span in spans.iter().take_while(|span| span.rows.start < rows.end) {
            let sequence = Sequence { simd, cache, pages: &self.step.pages[span.pages.clone()] };
            let mut queries = (rows.start.max(span.rows.start)..rows.end.min(span.rows.end)).flat_map(|row| {
                heads.clone().map(move |head| Query { row, head, length: span.position + row - span.rows.start + 1 })
            });
            loop {
                let mut strip = [Query::default(); STRIP];
                match strip.iter_mut().zip(&mut queries).map(|(slot, query)| *slot = query).count() {
                    0 => break,
                    1 => self.strip::<S, N, 1>(sequence, &strip[..1], &mut y, scratch),
                    count @ 2..=3 => self.strip::<S, N, 3>(sequence, &strip[..count], &mut y, scratch),
                    4 => self.strip::<S, N, 4>(sequence, &strip[..4], &mut y, scratch),
                    count => self.strip::<S, N, STRIP>(sequence, &strip[..count], &mut y, scratch),
                }
            }
        }
    }

    /// `queries` are in the order of their lengths. The last one repeats to make `R`.
    #[inline(always)]
    fn strip<S: Simd, N: Number, const R: usize>(
        &self,
        sequence: Sequence<S, N>,
        queries: &[Query],
        y: &mut Tile<f32>,
        mut scratch: &mut [u8],
    ) {
        let (size, last) = (self.heads.size, queries.len() - 1);
        let (shared, pages) = (queries[0].length, queries[last].length.div_ceil(PAGE));
        let q: [_; R] = std::array::from_fn(|r| {
            let Query { row, head, .. } = queries[r.min(last)];
            &self.q[(row * self.heads.query + head) * size..][..size]
        });
        let scores = carve::<[f32; PAGE]>(&mut scratch, R * pages);
        sequence.score(q, scores);
        let mut totals = [0.0; R];
        for ((query, scores), total) in queries.iter().zip(scores.chunks_mut(pages)).zip(&mut totals) {
            *total = sequence.weigh(scores, query.length);
        }

        let weights: [_; R] = std::array::from_fn(|r| scores[r.min(last) * pages..].as_flattened());
        for first in (0..size).step_by(LANES) {
            let sums = sequence.mix([f32x16::splat(sequence.simd, 0.0); R], weights, 0..shared, first);
            for (r, query) in queries.iter().enumerate() {
                // A weight of zero would not hide a later value that is NaN, so each query finishes alone.
                let [sum] = sequence.mix([sums[r]], [weights[r]], shared..query.length, first);
                let (at, count) = (query.head * size + first - y.cols().start, LANES.min(size - first));
                y.row(query.row)[at..][..count].copy_from_slice(&(sum / totals[r]).as_slice()[..count]);
            }
        }
    }
}

/// One key/value head of one sequence.
#[derive(Clone, Copy)]
pub struct Sequence<'a, S, N> {
    pub simd: S,
    pub cache: Head<'a, N>,
    pub pages: &'a [u32],
}

impl<S: Simd, N: Number> Sequence<'_, S, N> {
    /// Fills `scores`, which is `[R, pages]`, with `q·k / √size`.
    #[inline(always)]
    pub fn score<const R: usize>(self, q: [&[f32]; R], scores: &mut [[f32; PAGE]]) {
        let (size, pages) = (q[0].len(), scores.len() / R);
        let scale = (size as f32).sqrt().recip();
        for (at, &page) in self.pages[..pages].iter().enumerate() {
            let (keys, values) = (&self.cache.keys(page)[..size], self.cache.values(page, 0).as_ptr());
            let sums = multiply(
                [f32x16::splat(self.simd, 0.0); R],
                q,
                size,
                #[inline(always)]
                |channel| {
                    // The values are used next, in an order that the processor cannot foresee.
                    prefetch(self.simd, values.wrapping_add(channel).cast(), 1);
                    N::widen(self.simd, &keys[channel])
                },
            );
            let scales = f32x16::simd_from(self.simd, self.cache.key_scales(page)) * scale;
            for (r, sums) in sums.into_iter().enumerate() {
                scores[r * pages + at] = *(sums * scales);
            }
        }
    }

    /// Turns the first `length` scores into the weights of the stored values, and returns what to divide their mix by.
    #[inline(always)]
    fn weigh(self, scores: &mut [[f32; PAGE]], length: usize) -> f32 {
        let scores = &mut scores[..length.div_ceil(PAGE)];
        let Some((_, top)) = bounds(self.simd, &scores.as_flattened()[..length]) else { return f32::NAN };
        scores.as_flattened_mut()[length..].fill(f32::NEG_INFINITY);
        let mut total = f32x16::splat(self.simd, 0.0);
        for (scores, &page) in scores.iter_mut().zip(self.pages) {
            let weights = exp(f32::widen(self.simd, scores) - top);
            total += weights;
            *scores = *(weights * f32x16::simd_from(self.simd, self.cache.value_scales(page)));
        }
        total.reduce_sum()
    }

    /// Adds the weighted values at `positions` to `sums`, for the channels from `first` on.
    #[inline(always)]
    pub fn mix<const R: usize>(
        self,
        mut sums: [f32x16<S>; R],
        weights: [&[f32]; R],
        mut positions: Range<usize>,
        first: usize,
    ) -> [f32x16<S>; R] {
        while !positions.is_empty() {
            let values = &self.cache.values(self.pages[positions.start / PAGE], first)[positions.start % PAGE..];
            let values = &values[..values.len().min(positions.len())];
            sums = multiply(
                sums,
                std::array::from_fn(|r| &weights[r][positions.start..]),
                values.len(),
                #[inline(always)]
                |at| N::widen(self.simd, &values[at]),
            );
            positions.start += values.len();
        }
        sums
    }
}
