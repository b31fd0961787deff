//! Attention for one new token of a long sequence, which has too few key/value heads to keep the threads busy.
//!
//! One job takes the keys by pages, and another the values by channels. So no sum is split, the cache is read once, and the
//! result has the bits that it would have in any batch.

use super::{Attention, Sequence};
use crate::{
    cpu::{
        buffer::carve,
        cache::Cache,
        element::Element,
        pool::{Tile, Workers},
        simd::{LANES, dispatch, prefetch, store},
    },
    graph::{PAGE, Span},
};
use fearless_simd::{f32x16, prelude::*};
use std::{array::from_fn, ops::Range};

/// The fewest elements of the keys for which a second job pays.
const MIN_KEYS: usize = 64 << 10;
/// The query heads that are taken at once. Fewer would take as long, since each sum waits for its last term.
const HEADS: usize = 4;
/// How many pages ahead of their use values are prefetched.
const LOOKAHEAD: usize = 4;

impl Attention<'_> {
    pub fn is_worth_splitting(&self, threads: usize) -> bool {
        let (heads, spans) = (self.spec.heads, &self.step.spans);
        let is_long = |span: &Span| span.end().min(self.spec.max_keys()) * heads.kv * heads.size >= MIN_KEYS;
        spans.len() * heads.kv < threads && spans.iter().all(|span| span.rows.len() == 1 && is_long(span))
    }

    /// Does what [`Self::run`] does, for spans of one row. `scores` is working memory.
    pub fn run_split<N: Element>(&self, workers: &mut Workers, cache: &Cache, scores: &mut Vec<[f32; PAGE]>, y: &mut [f32]) {
        let (Workers { level, pool }, heads) = (workers, self.spec.heads);
        let (group, width, parts) = (heads.group(), heads.query * heads.size, (2 * pool.threads()).div_ceil(heads.kv));
        for (span, (q, y)) in self.step.spans.iter().zip(self.q.chunks(width).zip(y.chunks_mut(width))) {
            // From here on, positions count from the first page that the query sees.
            let start = self.spec.window_start(span.position);
            let (seen, head) = (start % PAGE..span.end() - start / PAGE * PAGE, |first| cache.head::<N>(first / group));
            let pages = &self.step.block_table(self.spec.pool(), span)[start / PAGE..span.end().div_ceil(PAGE)];
            scores.resize(scores.len().max(heads.query * pages.len()), [0.0; PAGE]);
            let scores = &mut scores[..heads.query * pages.len()];
            pool.tiles(scores, pages.len(), [group, pages.len().div_ceil(2 * parts)], |tile, scratch| {
                let (cache, pages) = (head(tile.rows().start), &pages[tile.cols()]);
                dispatch!(*level, simd => self.score_pages(Sequence { simd, cache, pages }, q, tile, scratch));
            });
            pool.tiles(y, heads.size, [group, heads.size.div_ceil(parts).next_multiple_of(LANES)], |tile, scratch| {
                let cache = head(tile.rows().start);
                dispatch!(*level, simd => self.mix_channels(Sequence { simd, cache, pages }, scores, seen.clone(), tile, scratch));
            });
        }
    }

    /// Fills a tile of the scores, which are `[heads, pages]`. The sequence has only the tile's pages.
    #[inline(always)]
    fn score_pages<S: Simd, N: Element>(
        &self,
        keys: Sequence<S, N>,
        q: &[f32],
        mut tile: Tile<[f32; PAGE]>,
        mut scratch: &mut [u8],
    ) {
        let (size, heads, pages) = (self.spec.heads.size, tile.rows(), keys.pages.len());
        let scores = carve::<[f32; PAGE]>(&mut scratch, HEADS * pages);
        for first in heads.clone().step_by(HEADS) {
            let q: [_; HEADS] = from_fn(|r| &q[(first + r).min(heads.end - 1) * size..][..size]);
            keys.score_prefetching(q, self.spec.scale, scores, |at| keys.cache.keys(keys.pages[(at + 1).min(pages - 1)]));
            (first..heads.end).zip(scores.chunks(pages)).for_each(|(head, scores)| tile.row(head).copy_from_slice(scores));
        }
    }

    /// Fills a tile of the result, which is `[heads, size]`.
    #[inline(always)]
    fn mix_channels<S: Simd, N: Element>(
        &self,
        values: Sequence<S, N>,
        scores: &[[f32; PAGE]],
        seen: Range<usize>,
        mut y: Tile<f32>,
        mut scratch: &mut [u8],
    ) {
        let (heads, channels, pages) = (y.rows(), y.cols(), values.pages.len());
        let p = carve::<[f32; PAGE]>(&mut scratch, HEADS * pages);
        for first in heads.clone().step_by(HEADS) {
            let (count, mut row_sums) = (HEADS.min(heads.end - first), [0.0; HEADS]);
            p[..count * pages].copy_from_slice(&scores[first * pages..][..count * pages]);
            for (r, p) in p.chunks_mut(pages).take(count).enumerate() {
                row_sums[r] = values.softmax(p, seen.clone(), self.sinks.map(|sinks| sinks[first + r]));
            }
            let p: [_; HEADS] = from_fn(|r| p[r.min(count - 1) * pages..].as_flattened());
            for channel in channels.clone().step_by(LANES) {
                let mut sums = [f32x16::splat(values.simd, 0.0); HEADS];
                for at in 0..pages {
                    let ahead = values.cache.values(values.pages[(at + LOOKAHEAD).min(pages - 1)], channel);
                    prefetch(values.simd, ahead.as_ptr().cast(), size_of_val(ahead));
                    sums = values.weighted_sum(sums, p, seen.start.max(at * PAGE)..seen.end.min((at + 1) * PAGE), channel);
                }
                for r in 0..count {
                    store(sums[r] / row_sums[r], &mut y.row(first + r)[channel - channels.start..]);
                }
            }
        }
    }
}
