//! Attention in training: one sequence at a time, through caches that all layers share.
//!
//! With `p = softmax(q·k · scale)`, `dp = dy·v` and `ds = p (dp − delta) · scale`, as in the FlashAttention paper:
//! `dq = ds·k`, `dk = dsᵀ·q` and `dv = pᵀ·dy`. One kernel gives all three. It scores a strip of rows against the other
//! side, which is the keys for `dq` and the queries for `dk` and `dv`, and then takes a weighted sum of that side's rows.

use crate::{
    cpu::{
        attention::{Attention, Sequence},
        buffer::{Buffer, carve, carved_bytes},
        cache::Cache,
        interpreter::{Interpreter, part},
        pool::{Tile, Workers},
        simd::{LANES, STRIP, dispatch, exp, log_sum_exp, update},
    },
    graph::{AttentionSpec, Heads, Op, PAGE, Qkv, Step, Token, Value},
};
use anyhow::Result;
use fearless_simd::{f32x16, prelude::*};
use std::{iter::repeat_n, ops::Range};

pub struct TrainAttention {
    /// The first cache holds the keys or the queries, and the second the values or `dy`.
    caches: [Cache; 2],
    /// The sequence in the caches.
    step: Step,
    pages: Vec<u32>,
    /// `[rows, query heads]`: the log-sum-exp of each query's scores, for the attention op `lse_of`.
    lse: Buffer,
    lse_of: Option<Value>,
}

/// What the gradients of an attention op read.
#[derive(Clone, Copy)]
struct Inputs<'a> {
    spec: AttentionSpec,
    qkv: [&'a [f32]; 3],
    sinks: Option<&'a [f32]>,
    dy: &'a [f32],
    /// `[rows, query heads]`: `delta = dy·y`.
    dots: &'a [f32],
}

/// The largest sizes that any attention op of a graph has.
#[derive(Clone, Copy)]
pub struct AttentionSizes {
    /// One key/value head for each query head.
    pub heads: Heads,
    pub rows: usize,
    pub pages: usize,
}

impl AttentionSizes {
    pub fn bytes(self) -> usize {
        2 * self.pages * PAGE * Cache::slot_bytes::<f32>(self.heads) + 4 * self.rows * self.heads.query
    }

    /// The scratch bytes that each thread needs.
    pub fn scratch_bytes(self) -> usize {
        2 * carved_bytes::<f32>(STRIP * self.pages * PAGE)
    }
}

impl TrainAttention {
    pub fn new(AttentionSizes { heads, rows, pages }: AttentionSizes) -> Result<Self> {
        let cache = || Cache::new(heads, pages, Cache::slot_bytes::<f32>(heads));
        Ok(Self {
            caches: [cache()?, cache()?],
            step: Step::default(),
            pages: (0..pages as u32).collect(),
            lse: Buffer::new(4 * rows * heads.query)?,
            lse_of: None,
        })
    }

    /// Runs an attention op or one of its gradients. The spans of `batch` are its sequences.
    pub fn run(&mut self, interpreter: &mut Interpreter, batch: &Step, value: Value, y: &mut [f32]) {
        let Interpreter { nodes, weights, workers, values, .. } = interpreter;
        let (input, sinks) = (|x: Value| values.get(x), |spec: AttentionSpec| spec.sinks.map(|sinks| weights.vector(sinks)));
        match nodes[value.0].op {
            Op::Attention { q, k, v, spec } => {
                self.lse_of = None;
                for rows in batch.spans.iter().map(|span| &span.rows) {
                    self.begin_sequence(rows.len(), spec.heads);
                    let ([q, k, v], at) = ([q, k, v].map(input).map(|x| &x[part(x, batch, rows)]), part(y, batch, rows));
                    self.caches[0].store::<f32>(workers, &self.step, spec.pool(), k, v);
                    Attention { step: &self.step, spec, q, sinks: sinks(spec) }.run::<f32>(workers, &self.caches[0], &mut y[at]);
                }
            }
            Op::AttentionGrad { of, dy, dots, qkv, y: result, spec } => {
                let inputs = Inputs { spec, qkv: qkv.map(input), sinks: sinks(spec), dy: input(dy), dots: input(dots) };
                self.backward(workers, batch, result, of, inputs, y);
            }
            ref op => unreachable!("{} is not attention", op.name()),
        }
    }

    /// The gradient for one input of the op `y`.
    fn backward(&mut self, workers: &mut Workers, batch: &Step, y: Value, of: Qkv, inputs: Inputs, dx: &mut [f32]) {
        if self.lse_of.replace(y) != Some(y) {
            self.compute_lse(workers, batch, inputs);
        }
        if let (Qkv::Sinks, Some(sinks)) = (of, inputs.sinks) {
            let terms = sinks.iter().cycle().zip(self.lse.get::<f32>()).zip(inputs.dots);
            return dx.iter_mut().zip(terms).for_each(|(dx, ((sink, lse), delta))| *dx = -(sink - lse).exp() * delta);
        }
        let (spec, heads, width) = (inputs.spec, inputs.spec.heads, dx.len() / batch.tokens.len());
        for rows in batch.spans.iter().map(|span| &span.rows) {
            let [q, k, v, dy, dots] =
                [inputs.qkv[0], inputs.qkv[1], inputs.qkv[2], inputs.dy, inputs.dots].map(|x| &x[part(x, batch, rows)]);
            let (own, other) = if of == Qkv::Query { ([q, dy], [k, v]) } else { ([k, v], [q, dy]) };
            self.begin_sequence(rows.len(), if of == Qkv::Query { heads } else { Heads { kv: heads.query, ..heads } });
            for (cache, x) in self.caches.iter_mut().zip(other) {
                cache.store::<f32>(workers, &self.step, spec.pool(), x, x);
            }
            let lse = &self.lse.get()[rows.start * heads.query..][..dots.len()];
            let gradient = Gradient { of, spec, own, caches: &self.caches, pages: &self.pages, lse, dots };
            let (level, at) = (workers.level, part(dx, batch, rows));
            workers.pool.tiles(&mut dx[at], width, [4 * STRIP, heads.size], |tile, scratch| {
                dispatch!(level, simd => gradient.tile(simd, tile, scratch));
            });
        }
    }

    fn compute_lse(&mut self, workers: &mut Workers, batch: &Step, Inputs { spec, qkv, sinks, .. }: Inputs) {
        let heads = spec.heads;
        for rows in batch.spans.iter().map(|span| &span.rows) {
            self.begin_sequence(rows.len(), heads);
            let [q, k, _] = qkv.map(|x| &x[part(x, batch, rows)]);
            self.caches[0].store::<f32>(workers, &self.step, spec.pool(), k, k);
            let lse = &mut self.lse.get_mut()[rows.start * heads.query..rows.end * heads.query];
            let (level, cache, pages) = (workers.level, &self.caches[0], &self.pages);
            workers.pool.tiles(lse, heads.query, [STRIP, heads.query], |mut tile, mut scratch| {
                let (rows, skipped) = (tile.rows(), spec.window_start(tile.rows().start) / PAGE);
                let (pages, seen) = (&pages[skipped..], rows.end.div_ceil(PAGE) - skipped);
                let scores = carve::<[f32; PAGE]>(&mut scratch, STRIP * seen);
                dispatch!(level, simd => for head in 0..heads.query {
                    let keys = Sequence { simd, cache: cache.head::<f32>(head / heads.group()), pages };
                    keys.score(strip(q, &rows, heads.query, head, heads.size), spec.scale, scores);
                    for (row, scores) in rows.clone().zip(scores.chunks(seen)) {
                        let visible = spec.window_start(row) - skipped * PAGE..=row - skipped * PAGE;
                        let lse = log_sum_exp(simd, &scores.as_flattened()[visible]);
                        tile.row(row)[head] = sinks.map_or(lse, |sinks| log_add_exp(lse, sinks[head].into())) as f32;
                    }
                });
            });
        }
    }

    fn begin_sequence(&mut self, length: usize, heads: Heads) {
        self.step.clear();
        self.step.push(repeat_n(Token::Id(0), length), 0, &self.pages);
        self.caches.iter_mut().for_each(|cache| cache.reshape(heads));
    }
}

fn log_add_exp(a: f64, b: f64) -> f64 {
    a.max(b) + (-(a - b).abs()).exp().ln_1p()
}

/// One of the `count` heads in each of `rows`. The last row repeats to make a whole strip.
#[inline(always)]
fn strip<'a>(x: &'a [f32], rows: &Range<usize>, count: usize, head: usize, size: usize) -> [&'a [f32]; STRIP] {
    std::array::from_fn(|r| &x[((rows.start + r).min(rows.end - 1) * count + head) * size..][..size])
}

/// One gradient of one sequence.
struct Gradient<'a> {
    of: Qkv,
    spec: AttentionSpec,
    /// `q` and `dy`, or `k` and `v`. The caches hold the other two.
    own: [&'a [f32]; 2],
    caches: &'a [Cache; 2],
    pages: &'a [u32],
    lse: &'a [f32],
    dots: &'a [f32],
}

impl Gradient<'_> {
    #[inline(always)]
    fn tile<S: Simd>(&self, simd: S, mut dx: Tile<f32>, scratch: &mut [u8]) {
        let (rows, head, group) = (dx.rows(), dx.cols().start / self.spec.heads.size, self.spec.heads.group());
        rows.clone().for_each(|row| dx.row(row).fill(0.0));
        for other in if self.of == Qkv::Query { head / group..head / group + 1 } else { head * group..(head + 1) * group } {
            for top in rows.clone().step_by(STRIP) {
                self.add_strip(simd, top..rows.end.min(top + STRIP), [head, other], &mut dx, scratch);
            }
        }
    }

    /// Adds to the gradient of `head` in `rows` the contribution of the other side's head `other`.
    #[inline(always)]
    fn add_strip<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        [head, other]: [usize; 2],
        dx: &mut Tile<f32>,
        mut scratch: &mut [u8],
    ) {
        let (Heads { query, kv, size }, queries) = (self.spec.heads, self.of == Qkv::Query);
        let (length, scale) = (self.dots.len() / query, self.spec.scale);
        let window = self.spec.max_keys().min(length);
        // A query sees the keys up to its own row, and a key is seen by the queries from its own row on.
        let seen =
            if queries { self.spec.window_start(rows.start)..rows.end } else { rows.start..length.min(rows.end - 1 + window) };
        let (seen, count) = (seen.start / PAGE * PAGE..seen.end, if queries { query } else { kv });
        let pages = &self.pages[seen.start / PAGE..seen.end.div_ceil(PAGE)];
        let sides = [0, 1].map(|side| Sequence { simd, cache: self.caches[side].head::<f32>(other), pages });
        let [scores, dp] = [(); 2].map(|()| carve::<[f32; PAGE]>(&mut scratch, STRIP * pages.len()));
        sides[0].score(strip(self.own[0], &rows, count, head, size), scale, scores);
        if self.of != Qkv::Value {
            sides[1].score(strip(self.own[1], &rows, count, head, size), scale, dp);
        }

        // Like the scores, `dp` is already scaled.
        for (page, first) in seen.clone().step_by(PAGE).enumerate() {
            let positions = f32x16::from_fn(simd, |lane| (first + lane) as f32);
            let (mut lse, mut delta) = (positions, positions);
            if !queries {
                let at = |lane: usize| (first + lane).min(length - 1) * query + other;
                (lse, delta) =
                    (f32x16::from_fn(simd, |lane| self.lse[at(lane)]), f32x16::from_fn(simd, |lane| self.dots[at(lane)]));
            }
            for (row, at) in rows.clone().zip((page..).step_by(pages.len())) {
                if queries {
                    (lse, delta) =
                        (f32x16::splat(simd, self.lse[row * query + head]), f32x16::splat(simd, self.dots[row * query + head]));
                }
                let p = exp(f32x16::simd_from(simd, scores[at]) - lse);
                let factor = if self.of == Qkv::Value { p } else { p * delta.mul_add(-scale, dp[at]) };
                let distances = if queries { -positions + row as f32 } else { positions - row as f32 };
                let visible = distances.simd_ge(0.0) & distances.simd_lt(window as f32);
                scores[at] = *visible.select(factor, f32x16::splat(simd, 0.0));
            }
        }

        let scores: [_; STRIP] = std::array::from_fn(|r| scores[r.min(rows.len() - 1) * pages.len()..].as_flattened());
        let mixed = sides[usize::from(self.of == Qkv::Value)];
        for first in (0..size).step_by(LANES) {
            let sums = mixed.weighted_sum([f32x16::splat(simd, 0.0); STRIP], scores, 0..seen.len(), first);
            for (row, sum) in rows.clone().zip(sums) {
                update(
                    simd,
                    &mut dx.row(row)[first..size.min(first + LANES)],
                    [],
                    #[inline(always)]
                    |dx, []| dx + sum,
                );
            }
        }
    }
}
