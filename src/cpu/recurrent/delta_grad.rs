//! The gradients of the gated delta rule, in the terms of `delta.rs`. A thread takes one value head of one sequence: it keeps
//! the state of each chunk on a pass forwards, and then carries `dS` backwards.
//!
//! With `f` the last row of `D`, `P = D ⊙ q kᵀ`, and `dS` the gradient for the state after the chunk:
//!
//! ```text
//! dvᵢ = βᵢ (fᵢ dSᵀkᵢ + Σₘ P[m][i] dyₘ − Σₘ D[m][i] (kₘ·kᵢ) dvₘ)     the last sum is over m > i
//! dP = D ⊙ dy uᵀ,  M = −D ⊙ dv uᵀ                                    M is 0 on its diagonal
//! dq = e dy Sᵀ + dP k
//! dk = (−e dv Sᵀ + M k) + (f u dSᵀ + dPᵀ q + Mᵀ k)                   from reading the state, and from writing it
//! dS ← e[last] dS + qᵀ (e dy) − kᵀ (e dv)
//! ```
//!
//! The gradient for ln α is `⟨dS, S⟩` at a chunk's first token, and falls by `q·dq + k·dk_read − k·dk_write` with each token.

use super::{
    block::{Block, ZERO, add_product, dot, scale_rows, set_row, times, transposed},
    delta::{CHUNK, Delta, Gates, HeadState, Tokens, blocks},
};
use crate::{
    cpu::{
        buffer::{carve, carved_bytes},
        pool::{Tile, Workers},
        simd::{LANES, dispatch, store},
    },
    graph::{DeltaHeads, DeltaInput},
};
use fearless_simd::{f32x16, prelude::*};
use std::ops::Range;

pub struct DeltaGrads<'a> {
    pub delta: Delta<'a>,
    pub dy: &'a [f32],
}

impl DeltaGrads<'_> {
    /// For sequences of up to `longest` tokens.
    pub fn scratch_bytes(heads: DeltaHeads, longest: usize) -> usize {
        let ([keys, values], states) = (blocks(heads), longest.div_ceil(CHUNK) * HeadState::floats(heads));
        Delta::scratch_bytes(heads) + carved_bytes::<f32>(states) + carved_bytes::<Block>(keys * values + 3 * keys)
    }

    pub fn run(&self, Workers { level, pool }: &mut Workers, grads: &mut [f32]) {
        let (heads, rows) = (self.delta.heads, self.delta.rows());
        pool.tiles(grads, heads.value * heads.grads_size(), [rows, heads.grads_size()], |tile, scratch| {
            dispatch!(*level, simd => self.head(simd, tile, scratch));
        });
    }

    #[inline(always)]
    fn head<S: Simd>(&self, simd: S, mut grads: Tile<f32>, mut scratch: &mut [u8]) {
        let (heads, rows, floats) = (self.delta.heads, self.delta.rows(), HeadState::floats(self.delta.heads));
        let (head, chunk) =
            (grads.cols().start / heads.grads_size(), |index: usize| index * CHUNK..rows.min((index + 1) * CHUNK));
        let (running, saved) = (carve::<f32>(&mut scratch, floats), carve::<f32>(&mut scratch, rows.div_ceil(CHUNK) * floats));
        running.fill(0.0);
        for (index, saved) in saved.chunks_mut(floats).enumerate() {
            HeadState::new(heads, running).end_chunk(simd);
            self.delta.chunk(simd, head, chunk(index), 0, &mut HeadState::new(heads, running), None, scratch);
            saved.copy_from_slice(running);
        }
        let dstate = carve::<Block>(&mut scratch, blocks(heads).iter().product());
        dstate.fill(ZERO);
        for (index, saved) in saved.chunks_mut(floats).enumerate().rev() {
            self.chunk(simd, chunk(index), &HeadState::new(heads, saved), dstate, &mut grads, scratch);
        }
    }

    #[inline(always)]
    fn chunk<S: Simd>(
        &self,
        simd: S,
        rows: Range<usize>,
        state: &HeadState,
        dstate: &mut [Block],
        grads: &mut Tile<f32>,
        mut scratch: &mut [u8],
    ) {
        let (heads, count, across) = (self.delta.heads, rows.len(), state.values.len());
        let (head, from_start, to_end) =
            (grads.cols().start / heads.grads_size(), *state.decays_from_start, state.decays[count - 1]);
        let Tokens { q, k, scales } = self.delta.tokens(simd, head, rows.clone(), &mut scratch);
        q.iter_mut().chain(&mut *k).for_each(|block| block[count..].fill(ZERO[0]));
        let [dy, dv, dq, read, write] = [across, across, q.len(), q.len(), q.len()].map(|count| {
            let blocks = carve::<Block>(&mut scratch, count);
            blocks.fill(ZERO);
            blocks
        });
        let mut betas = ZERO[0];
        for (token, row) in rows.clone().enumerate() {
            set_row(simd, dy, token, &self.dy[(row * heads.value + head) * heads.value_size..][..heads.value_size]);
            betas[token] = self.delta.gates(row, head).beta;
        }

        let (by_q, by_k) = (pairs(simd, q, state.keys, state.decays), pairs(simd, k, state.keys, state.decays));
        for (k, dstate) in k.iter().zip(dstate.chunks(across)) {
            dv.iter_mut().zip(dstate).for_each(|(dv, dstate)| add_product(simd, dv, k, dstate));
        }
        scale_rows(simd, dv, to_end);
        let seen_by = transposed(simd, &by_q);
        dv.iter_mut().zip(&*dy).for_each(|(dv, dy)| add_product(simd, dv, &seen_by, dy));
        for token in (0..CHUNK).rev() {
            for dv in &mut *dv {
                let mut sum = f32x16::simd_from(simd, dv[token]);
                for later in (token + 1..CHUNK).rev() {
                    sum = f32x16::simd_from(simd, dv[later]).mul_add(-by_k[later][token], sum);
                }
                dv[token] = *(sum * betas[token]);
            }
        }

        let (mut dp, mut m) = (ZERO, ZERO);
        for ((dy, dv), u) in dy.iter().zip(&*dv).zip(&*state.values) {
            let u = transposed(simd, u);
            add_product(simd, &mut dp, dy, &u);
            add_product(simd, &mut m, dv, &u);
        }
        // The diagonal adds nothing to α's gradient but rounding, so it joins dq and dk last.
        let mut diagonal = ZERO[0];
        for (token, decays) in state.decays.iter().enumerate() {
            diagonal[token] = dp[token][token];
            (dp[token], m[token]) = (times(simd, *decays, dp[token]), times(simd, decays.map(|decay| -decay), m[token]));
            (dp[token][token], m[token][token]) = (0.0, 0.0);
        }
        for (index, (matrix, dstate)) in state.matrix.iter().zip(&*dstate).enumerate() {
            let (depth, block, matrix) = (index / across, index % across, transposed(simd, matrix));
            add_product(simd, &mut dq[depth], &dy[block], &matrix);
            add_product(simd, &mut read[depth], &dv[block], &matrix);
            add_product(simd, &mut write[depth], &state.values[block], &transposed(simd, dstate));
        }
        let (negated, dp_t, m_t) = (from_start.map(|decay| -decay), transposed(simd, &dp), transposed(simd, &m));
        for (blocks, factors) in [(&mut *dq, from_start), (&mut *read, negated), (&mut *write, to_end)] {
            scale_rows(simd, blocks, factors);
        }
        for (depth, (q, k)) in q.iter().zip(&*k).enumerate() {
            add_product(simd, &mut dq[depth], &dp, k);
            add_product(simd, &mut read[depth], &m, k);
            add_product(simd, &mut write[depth], &dp_t, q);
            add_product(simd, &mut write[depth], &m_t, k);
        }

        for (token, row) in rows.clone().enumerate() {
            let (dv_row, gates) = grads.row(row)[2 * heads.key_size..].split_at_mut(heads.value_size);
            for (dv, values) in dv.iter().zip(dv_row.chunks_mut(LANES)) {
                store(f32x16::simd_from(simd, dv[token]), values);
            }
            gates[0] = dot(simd, dv, state.values, token) * (1.0 - betas[token]) / betas[token].max(f32::MIN_POSITIVE);
        }
        scale_rows(simd, dstate, [from_start[count - 1]; LANES]);
        scale_rows(simd, dy, from_start);
        scale_rows(simd, dv, negated);
        for ((dstate, q), keys) in dstate.chunks_mut(across).zip(&*q).zip(&*state.keys) {
            let q = transposed(simd, q);
            for ((dstate, dy), dv) in dstate.iter_mut().zip(&*dy).zip(&*dv) {
                add_product(simd, dstate, &q, dy);
                add_product(simd, dstate, keys, dv);
            }
        }

        let mut dg = 0.0;
        for row in 0..LANES {
            dg += dot(simd, dstate, state.matrix, row);
        }
        for (token, row) in rows.enumerate() {
            let (Gates { log_decay, slope, .. }, grads) = (self.delta.gates(row, head), grads.row(row));
            grads[heads.grad_start(DeltaInput::A)..].copy_from_slice(&[dg * slope, dg * log_decay]);
            let (of_q, of_read, of_write) = (dot(simd, q, dq, token), dot(simd, k, read, token), dot(simd, k, write, token));
            dg -= of_q + of_read - of_write;

            // The gradient of an L2 norm takes out the part along its result.
            let own = diagonal[token] * by_q[token][token];
            let (along_q, along_k) = ((of_q + own) * heads.key_size as f32, of_read + of_write + own);
            let (dq_row, dk_row) = grads[..2 * heads.key_size].split_at_mut(heads.key_size);
            for (depth, (dq_row, dk_row)) in dq_row.chunks_mut(LANES).zip(dk_row.chunks_mut(LANES)).enumerate() {
                let (q, k) = (f32x16::simd_from(simd, q[depth][token]), f32x16::simd_from(simd, k[depth][token]));
                store((k.mul_add(diagonal[token], dq[depth][token]) - q * along_q) * scales[0][token], dq_row);
                let dk = q.mul_add(diagonal[token], read[depth][token]) + f32x16::simd_from(simd, write[depth][token]);
                store((dk - k * along_k) * scales[1][token], dk_row);
            }
        }
    }
}

/// `decays ⊙ rows · keys`
#[inline(always)]
fn pairs<S: Simd>(simd: S, rows: &[Block], keys: &[Block], decays: &Block) -> Block {
    let mut pairs = ZERO;
    rows.iter().zip(keys).for_each(|(rows, keys)| add_product(simd, &mut pairs, rows, keys));
    for (pairs, &decays) in pairs.iter_mut().zip(decays) {
        *pairs = times(simd, *pairs, decays);
    }
    pairs
}

/// Takes one input's gradient out of every head's.
pub fn gather(workers: &mut Workers, heads: DeltaHeads, of: DeltaInput, grads: &[f32], dx: &mut [f32]) {
    let (DeltaHeads { key_size, value_size, .. }, size) = (heads, heads.grads_size());
    if of != DeltaInput::Qkv {
        return dx.iter_mut().zip(grads.chunks(size)).for_each(|(dx, grads)| *dx = grads[heads.grad_start(of)]);
    }
    workers.pool.tiles(dx, heads.qkv_width(), [CHUNK, heads.qkv_width()], |mut tile, _| {
        for row in tile.rows() {
            let dx = tile.row(row);
            dx.fill(0.0);
            for (head, grads) in grads[row * heads.value * size..].chunks(size).take(heads.value).enumerate() {
                let parts = [&grads[..key_size], &grads[key_size..][..key_size], &grads[2 * key_size..][..value_size]];
                for (start, part) in heads.starts(head).into_iter().zip(parts) {
                    dx[start..].iter_mut().zip(part).for_each(|(dx, term)| *dx += term);
                }
            }
        }
    });
}
