//! The gated delta rule, in chunks. A thread takes one value head of one sequence.
//!
//! With `S` the state before a chunk, `e[i]` the decay from there to token i and `D[i][j]` that from token j to token i, the
//! state after token i is `e[i] S + Σⱼ D[i][j] kⱼ uⱼᵀ`. So a chunk reads `S` in two matrix products and changes it in one.
//!
//! Chunks start at fixed positions, and a sequence's state holds the keys and values of its unfinished chunk. A result
//! therefore does not depend on how the sequence is cut into steps, and decoding writes `S` only once in a chunk.

use super::block::{Block, Vector, ZERO, add_product, dot, scale_rows, set_row, times};
use crate::{
    cpu::{
        buffer::{carve, carved_bytes},
        pool::{Tile, Workers},
        simd::{LANES, dispatch, load, store},
    },
    graph::{DeltaHeads, DeltaRule},
};
use bytemuck::cast_slice_mut;
use fearless_simd::{f32x16, prelude::*};
use std::ops::Range;

/// The tokens in a chunk.
pub const CHUNK: usize = LANES;
/// Smaller decays become 0, which keeps slow subnormal numbers out of the products.
const MIN_DECAY: f32 = 1e-20;

/// The rule over consecutive rows of one sequence.
#[derive(Clone, Copy)]
pub struct Delta<'a> {
    pub heads: DeltaHeads,
    pub a_log: &'a [f32],
    pub dt_bias: &'a [f32],
    pub qkv: &'a [f32],
    pub b: &'a [f32],
    pub a: &'a [f32],
}

/// The blocks across a head's keys and across its values.
pub fn blocks(heads: DeltaHeads) -> [usize; 2] {
    [heads.key_size, heads.value_size].map(|size| size.div_ceil(LANES))
}

/// One head's part of a sequence's state.
pub struct HeadState<'a> {
    /// `S`, as `[key blocks, value blocks]`.
    pub matrix: &'a mut [Block],
    /// A column for each token of the chunk so far.
    pub keys: &'a mut [Block],
    /// u, with a row for each token.
    pub values: &'a mut [Block],
    /// `D`, which is 0 above its diagonal.
    pub decays: &'a mut Block,
    /// `e`
    pub decays_from_start: &'a mut Vector,
}

/// The normed queries and keys of some tokens of a chunk, a row for each.
pub struct Tokens<'a> {
    pub q: &'a mut [Block],
    pub k: &'a mut [Block],
    /// What each q and each k was multiplied by.
    pub scales: [Vector; 2],
}

/// One token's gates for one head.
pub struct Gates {
    pub beta: f32,
    /// ln α, and its derivative by `a`.
    pub log_decay: f32,
    pub slope: f32,
}

impl<'a> HeadState<'a> {
    pub fn floats(heads: DeltaHeads) -> usize {
        let [keys, values] = blocks(heads);
        ((keys * values + keys + values + 1) * LANES + 1) * LANES
    }

    pub fn new(heads: DeltaHeads, floats: &'a mut [f32]) -> Self {
        let ([keys, values], (all, last)) = (blocks(heads), cast_slice_mut::<_, Vector>(floats).as_chunks_mut());
        let (matrix, rest) = all.split_at_mut(keys * values);
        let (keys, rest) = rest.split_at_mut(keys);
        let (values, rest) = rest.split_at_mut(values);
        Self { matrix, keys, values, decays: &mut rest[0], decays_from_start: &mut last[0] }
    }

    /// Adds a finished chunk to `S`.
    #[inline(always)]
    pub fn end_chunk<S: Simd>(&mut self, simd: S) {
        scale_rows(simd, self.values, self.decays[CHUNK - 1]);
        for (matrix, keys) in self.matrix.chunks_mut(self.values.len()).zip(&*self.keys) {
            scale_rows(simd, matrix, [self.decays_from_start[CHUNK - 1]; LANES]);
            for (block, values) in matrix.iter_mut().zip(&*self.values) {
                add_product(simd, block, keys, values);
            }
        }
    }

    /// Fills in the decays of the chunk's token `at`.
    #[inline(always)]
    fn decay<S: Simd>(&mut self, simd: S, at: usize, alpha: f32) {
        let (pairs, from_start) =
            if at == 0 { ([0.0; LANES], 1.0) } else { (self.decays[at - 1], self.decays_from_start[at - 1]) };
        let (alpha, pairs) = (flushed(alpha), f32x16::simd_from(simd, pairs));
        self.decays[at] = *(pairs * alpha).simd_lt(MIN_DECAY).select(f32x16::splat(simd, 0.0), pairs * alpha);
        (self.decays[at][at], self.decays_from_start[at]) = (1.0, flushed(from_start * alpha));
    }
}

fn flushed(decay: f32) -> f32 {
    if decay < MIN_DECAY { 0.0 } else { decay }
}

fn sigmoid(x: f32) -> f32 {
    (1.0 + (-x).exp()).recip()
}

impl Delta<'_> {
    pub fn state_floats(heads: DeltaHeads) -> usize {
        heads.value * HeadState::floats(heads)
    }

    pub fn scratch_bytes(heads: DeltaHeads) -> usize {
        let [keys, values] = blocks(heads);
        carved_bytes::<f32>(HeadState::floats(heads)) + carved_bytes::<Block>(2 * (keys + values + 1))
    }

    pub fn rows(&self) -> usize {
        self.b.len() / self.heads.value
    }

    /// The first row is at `position`. `state` is empty in training.
    pub fn run(&self, Workers { level, pool }: &mut Workers, position: usize, state: &mut [f32], y: &mut [f32]) {
        let (heads, floats) = (self.heads, HeadState::floats(self.heads));
        pool.columns(y, [heads.value * heads.value_size, heads.value_size], (state, floats), |y, state, scratch| {
            dispatch!(*level, simd => self.head(simd, position, y, state, scratch));
        });
    }

    #[inline(always)]
    fn head<S: Simd>(&self, simd: S, position: usize, mut y: Tile<f32>, state: &mut [f32], mut scratch: &mut [u8]) {
        let (head, fresh) = (y.cols().start / self.heads.value_size, carve(&mut scratch, HeadState::floats(self.heads)));
        if state.is_empty() {
            fresh.fill(0.0);
        }
        let (mut state, mut row) = (HeadState::new(self.heads, if state.is_empty() { fresh } else { state }), 0);
        while row < self.rows() {
            let at = (position + row) % CHUNK;
            let rows = row..self.rows().min(row + CHUNK - at);
            self.chunk(simd, head, rows.clone(), at, &mut state, Some(&mut y), scratch);
            if at + rows.len() == CHUNK {
                state.end_chunk(simd);
            }
            row = rows.end;
        }
    }

    /// Takes `rows` as the tokens of a chunk from `first` on.
    #[inline(always)]
    #[expect(clippy::too_many_arguments)]
    pub fn chunk<S: Simd>(
        &self,
        simd: S,
        head: usize,
        rows: Range<usize>,
        first: usize,
        state: &mut HeadState,
        mut y: Option<&mut Tile<f32>>,
        mut scratch: &mut [u8],
    ) {
        let (count, across) = (rows.len(), state.values.len());
        let Tokens { q, k, .. } = self.tokens(simd, head, rows.clone(), &mut scratch);
        for (keys, k) in state.keys.iter_mut().zip(&*k) {
            for (token, k) in k[..count].iter().enumerate() {
                keys.iter_mut().zip(k).for_each(|(keys, &k)| keys[first + token] = k);
            }
        }
        // The products of each q and k with `S`, and in the last block with the chunk's keys.
        let [of_q, of_k] = [(); 2].map(|()| carve::<Block>(&mut scratch, across + 1));
        of_q.iter_mut().chain(&mut *of_k).for_each(|block| block[..count].fill(ZERO[0]));
        for (depth, (matrix, keys)) in state.matrix.chunks(across).zip(&*state.keys).enumerate() {
            for ((block, of_q), of_k) in matrix.iter().chain([keys]).zip(&mut *of_q).zip(&mut *of_k) {
                add_product(simd, &mut of_k[..count], &k[depth], block);
                if y.is_some() {
                    add_product(simd, &mut of_q[..count], &q[depth], block);
                }
            }
        }

        for (token, row) in rows.enumerate() {
            let (at, Gates { beta, log_decay, .. }) = (first + token, self.gates(row, head));
            state.decay(simd, at, log_decay.exp());
            let (decays, from_start) = (state.decays[at], state.decays_from_start[at]);
            let (by_q, by_k) = (times(simd, decays, of_q[across][token]), times(simd, decays, of_k[across][token]));
            for (block, (values, v)) in state.values.iter_mut().zip(self.qkv(row, head)[2].chunks(LANES)).enumerate() {
                let mut result = f32x16::simd_from(simd, of_q[block][token]) * from_start;
                let mut recalled = f32x16::simd_from(simd, of_k[block][token]) * from_start;
                for ((&u, by_q), by_k) in values[..at].iter().zip(by_q).zip(by_k) {
                    let u = f32x16::simd_from(simd, u);
                    (result, recalled) = (u.mul_add(by_q, result), u.mul_add(by_k, recalled));
                }
                let u = (load(simd, v) - recalled) * beta;
                values[at] = *u;
                if let Some(y) = &mut y {
                    store(u.mul_add(by_q[at], result), &mut y.row(row)[block * LANES..]);
                }
            }
        }
    }

    /// The rows past the last are left as they were.
    #[inline(always)]
    pub fn tokens<'s, S: Simd>(&self, simd: S, head: usize, rows: Range<usize>, scratch: &mut &'s mut [u8]) -> Tokens<'s> {
        let ([q, k], mut scales) = ([(); 2].map(|()| carve::<Block>(scratch, blocks(self.heads)[0])), [ZERO[0]; 2]);
        for (token, row) in rows.enumerate() {
            for (side, (blocks, size)) in [(&mut *q, self.heads.key_size), (&mut *k, 1)].into_iter().enumerate() {
                set_row(simd, blocks, token, self.qkv(row, head)[side]);
                let squares = (dot(simd, blocks, blocks, token) + DeltaRule::EPS) * size as f32;
                // Squares that overflow would scale the head to zeros and hide the fault.
                let scale = if squares.is_finite() { squares.sqrt().recip() } else { f32::NAN };
                for block in blocks {
                    block[token] = *(f32x16::simd_from(simd, block[token]) * scale);
                }
                scales[side][token] = scale;
            }
        }
        Tokens { q, k, scales }
    }

    pub fn gates(&self, row: usize, head: usize) -> Gates {
        let (at, rate) = (row * self.heads.value + head, -self.a_log[head].exp());
        let a = self.a[at] + self.dt_bias[head];
        let softplus = a.max(0.0) + (-a.abs()).exp().ln_1p();
        Gates { beta: sigmoid(self.b[at]), log_decay: rate * softplus, slope: rate * sigmoid(a) }
    }

    #[inline(always)]
    fn qkv(&self, row: usize, head: usize) -> [&[f32]; 3] {
        let (heads @ DeltaHeads { key_size, value_size, .. }, [q, k, v]) = (self.heads, self.heads.starts(head));
        let row = &self.qkv[row * heads.qkv_width()..];
        [&row[q..][..key_size], &row[k..][..key_size], &row[v..][..value_size]]
    }
}
