//! Measures the processor's limits, with loops that do nothing but read or multiply.

use super::{
    Cpu,
    pool::Pool,
    simd::{self, LANES, STRIP, dispatch},
};
use crate::graph::Peaks;
use anyhow::Result;
use fearless_simd::{Level, f32x16, prelude::*};
use std::hint::black_box;

/// The floats that are read to measure bandwidth: several times the largest processor caches.
const FLOATS: usize = 64 << 20;
/// The floats that a thread reads in one task.
const PIECE: usize = 1 << 18;
/// Places that a thread reads from at once, as a matrix product does. One alone keeps too few loads in flight.
const STREAMS: usize = 4;
const ITERATIONS: usize = 1 << 14;

impl Cpu {
    /// Measures memory bandwidth and f32 arithmetic, on all cores.
    pub fn peaks() -> Result<Peaks> {
        let (level, threads) = (Level::new(), rayon::current_num_threads());
        let mut pool = Pool::new(threads, 0)?;
        let floats = vec![1.0; FLOATS];
        let mut rate = |tasks: usize, task: &(dyn Fn(usize) -> f32 + Sync)| {
            Peaks::rate(|rounds| {
                pool.each(&mut vec![0.0; rounds * tasks], |at, result, _| *result = black_box(task(at % tasks)));
                Ok(())
            })
        };
        let reads = rate(FLOATS / PIECE, &|piece| dispatch!(level, simd => read(simd, &floats[piece * PIECE..][..PIECE])))?;
        let products = rate(threads, &|_| dispatch!(level, simd => multiply(simd)))?;
        Ok(Peaks {
            gb_s: reads * (4 * FLOATS) as f64 / 1e9,
            tflop_s: products * (2 * threads * ITERATIONS * STRIP * LANES) as f64 / 1e12,
            matrix_tflop_s: None,
        })
    }
}

#[inline(always)]
fn read<S: Simd>(simd: S, piece: &[f32]) -> f32 {
    let vectors = piece.as_chunks::<LANES>().0;
    let (length, mut sums) = (vectors.len() / STREAMS, [f32x16::splat(simd, 0.0); STREAMS]);
    for at in 0..length {
        for (stream, sum) in sums.iter_mut().enumerate() {
            let vector = &vectors[stream * length + at];
            simd::prefetch(simd, vector.as_ptr().cast::<u8>().wrapping_add(1024), 1);
            *sum += f32x16::simd_from(simd, *vector);
        }
    }
    total(sums)
}

#[inline(always)]
fn multiply<S: Simd>(simd: S) -> f32 {
    let (factor, mut chains) = black_box((f32x16::splat(simd, 0.5), [f32x16::splat(simd, 1.0); STRIP]));
    for _ in 0..ITERATIONS {
        for chain in &mut chains {
            *chain = factor.mul_add(factor, *chain);
        }
    }
    total(chains)
}

#[inline(always)]
fn total<S: Simd, const N: usize>(sums: [f32x16<S>; N]) -> f32 {
    let mut total = 0.0;
    for sum in sums {
        total += sum.reduce_sum();
    }
    total
}
