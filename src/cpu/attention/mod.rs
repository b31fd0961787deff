//! Attention over the paged cache.
//!
//! Queries that share a key/value head are taken in strips of up to [`STRIP`], so each key and value is loaded once for a strip.

mod split;

use super::{
    buffer::{carve, carved_bytes},
    cache::{Cache, Head},
    element::Element,
    pool::{Tile, Workers},
    simd::{LANES, STRIP, bounds, dispatch, exp, multiply, prefetch, store},
};
use crate::graph::{AttentionSpec, Heads, PAGE, Step};
use fearless_simd::{f32x16, prelude::*};
use std::ops::Range;

pub struct Attention<'a> {
    pub step: &'a Step,
    pub spec: AttentionSpec,
    pub q: &'a [f32],
    pub sinks: Option<&'a [f32]>,
}

#[derive(Clone, Copy, Default)]
struct Query {
    row: usize,
    head: usize,
    /// The query attends to the positions `start..end`.
    start: usize,
    end: usize,
}

impl Attention<'_> {
    /// The scratch bytes that each thread needs for sequences of up to `slots` tokens.
    pub fn scratch_bytes(heads: Heads, slots: usize) -> usize {
        carved_bytes::<f32>(STRIP * slots.next_multiple_of(PAGE)).max(Cache::scratch_bytes(heads))
    }

    /// The cache, whose element type is `N`, already holds the step's keys and values.
    pub fn run<N: Element>(&self, workers: &mut Workers, cache: &Cache, y: &mut [f32]) {
        let (Workers { level, pool }, heads) = (workers, self.spec.heads);
        // Only rows of one sequence share their keys.
        let rows = if self.step.spans.len() == self.step.tokens.len() { 1 } else { STRIP };
        // The query heads of one key/value head are split only if threads would idle otherwise. No sum depends on the split.
        let together = if self.step.tokens.len().div_ceil(rows) * heads.kv < pool.threads() { 1 } else { heads.group() };
        pool.tiles(y, heads.query * heads.size, [rows, together * heads.size], |tile, scratch| {
            dispatch!(*level, simd => self.tile::<_, N>(simd, cache, tile, scratch));
        });
    }

    #[inline(always)]
    fn tile<S: Simd, N: Element>(&self, simd: S, cache: &Cache, mut y: Tile<f32>, scratch: &mut [u8]) {
        let size = self.spec.heads.size;
        let (rows, heads) = (y.rows(), y.cols().start / size..y.cols().end / size);
        let cache = cache.head::<N>(heads.start / self.spec.heads.group());
        let spans = &self.step.spans[self.step.spans.partition_point(|span| span.rows.end <= rows.start)..];
        for span in spans.iter().take_while(|span| span.rows.start < rows.end) {
            let sequence = Sequence { simd, cache, pages: self.step.block_table(self.spec.pool(), span) };
            let mut queries = (rows.start.max(span.rows.start)..rows.end.min(span.rows.end)).flat_map(|row| {
                let position = span.position + row - span.rows.start;
                let (start, end) = (self.spec.window_start(position), if self.spec.causal { position + 1 } else { span.end() });
                heads.clone().map(move |head| Query { row, head, start, end })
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

    /// Attends for up to `R` queries, which are in the order of their positions. The last query repeats to fill the strip.
    #[inline(always)]
    fn strip<S: Simd, N: Element, const R: usize>(
        &self,
        sequence: Sequence<S, N>,
        queries: &[Query],
        y: &mut Tile<f32>,
        mut scratch: &mut [u8],
    ) {
        let (size, last) = (self.spec.heads.size, queries.len() - 1);
        // From here on, positions count from the first page that a query sees.
        let skipped = queries[0].start / PAGE;
        let sequence = Sequence { pages: &sequence.pages[skipped..], ..sequence };
        let seen = |r: usize| queries[r].start - skipped * PAGE..queries[r].end - skipped * PAGE;
        let (common, pages) = (seen(last).start..seen(0).end.max(seen(last).start), seen(last).end.div_ceil(PAGE));
        let q: [_; R] = std::array::from_fn(|r| {
            let Query { row, head, .. } = queries[r.min(last)];
            &self.q[(row * self.spec.heads.query + head) * size..][..size]
        });
        let scores = carve::<[f32; PAGE]>(&mut scratch, R * pages);
        sequence.score(q, self.spec.scale, scores);
        let mut row_sums = [0.0; R];
        for (r, scores) in scores.chunks_mut(pages).take(queries.len()).enumerate() {
            row_sums[r] = sequence.softmax(scores, seen(r), self.sinks.map(|sinks| sinks[queries[r].head]));
        }

        let p: [_; R] = std::array::from_fn(|r| scores[r.min(last) * pages..].as_flattened());
        for first in (0..size).step_by(LANES) {
            // A probability of zero would not hide a value that is NaN, so each query starts and finishes alone.
            let mut sums = [f32x16::splat(sequence.simd, 0.0); R];
            for r in 0..last {
                [sums[r]] = sequence.weighted_sum([sums[r]], [p[r]], seen(r).start..seen(r).end.min(common.start), first);
            }
            let sums = sequence.weighted_sum(sums, p, common.clone(), first);
            for (r, query) in queries.iter().enumerate() {
                let [sum] = sequence.weighted_sum([sums[r]], [p[r]], common.end..seen(r).end, first);
                let at = query.head * size - y.cols().start;
                store(sum / row_sums[r], &mut y.row(query.row)[at + first..at + size]);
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

impl<'a, S: Simd, N: Element> Sequence<'a, S, N> {
    /// Fills `scores`, which is `[R, pages]`, with `q·k · scale`.
    #[inline(always)]
    pub fn score<const R: usize>(self, q: [&[f32]; R], scale: f32, scores: &mut [[f32; PAGE]]) {
        // The values are used next, in an order that the processor cannot foresee.
        self.score_prefetching(q, scale, scores, |at| self.cache.values(self.pages[at], 0));
    }

    /// While it reads the keys of page number `at`, it prefetches as many bytes from `ahead(at)` on.
    #[inline(always)]
    fn score_prefetching<const R: usize>(
        self,
        q: [&[f32]; R],
        scale: f32,
        scores: &mut [[f32; PAGE]],
        ahead: impl Fn(usize) -> &'a [[N; LANES]],
    ) {
        let (size, pages) = (q[0].len(), scores.len() / R);
        for (at, &page) in self.pages[..pages].iter().enumerate() {
            let (keys, ahead) = (&self.cache.keys(page)[..size], ahead(at).as_ptr());
            let sums = multiply(
                [f32x16::splat(self.simd, 0.0); R],
                q,
                size,
                #[inline(always)]
                |channel| {
                    prefetch(self.simd, ahead.wrapping_add(channel).cast(), 1);
                    N::widen(self.simd, &keys[channel])
                },
            );
            let scales = f32x16::simd_from(self.simd, self.cache.key_scales(page)) * scale;
            for (r, sums) in sums.into_iter().enumerate() {
                scores[r * pages + at] = *(sums * scales);
            }
        }
    }

    /// Replaces the scores at `seen` with `exp(score − row_max)` times each value's scale. Returns the row's sum.
    #[inline(always)]
    fn softmax(self, scores: &mut [[f32; PAGE]], seen: Range<usize>, sink: Option<f32>) -> f32 {
        let scores = &mut scores[..seen.end.div_ceil(PAGE)];
        let Some((_, row_max)) = bounds(self.simd, &scores.as_flattened()[seen.clone()]) else { return f32::NAN };
        let row_max = sink.map_or(row_max, |sink| sink.max(row_max));
        scores.as_flattened_mut()[..seen.start].fill(f32::NEG_INFINITY);
        scores.as_flattened_mut()[seen.end..].fill(f32::NEG_INFINITY);
        let mut row_sum = f32x16::splat(self.simd, 0.0);
        for (scores, &page) in scores.iter_mut().zip(self.pages) {
            let p = exp(f32::widen(self.simd, scores) - row_max);
            row_sum += p;
            *scores = *(p * f32x16::simd_from(self.simd, self.cache.value_scales(page)));
        }
        row_sum.reduce_sum() + sink.map_or(0.0, |sink| (sink - row_max).exp())
    }

    /// Adds `p · V` over `positions` to `sums`, for the [`LANES`] channels from `first` on.
    #[inline(always)]
    pub fn weighted_sum<const R: usize>(
        self,
        mut sums: [f32x16<S>; R],
        p: [&[f32]; R],
        mut positions: Range<usize>,
        first: usize,
    ) -> [f32x16<S>; R] {
        while !positions.is_empty() {
            let values = &self.cache.values(self.pages[positions.start / PAGE], first)[positions.start % PAGE..];
            let values = &values[..values.len().min(positions.len())];
            sums = multiply(
                sums,
                std::array::from_fn(|r| &p[r][positions.start..]),
                values.len(),
                #[inline(always)]
                |at| N::widen(self.simd, &values[at]),
            );
            positions.start += values.len();
        }
        sums
    }
}
