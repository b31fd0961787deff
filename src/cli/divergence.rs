//! How far one model's predictions are from another's.

use crate::Output;
use anyhow::{Context, Result};
use rayon::prelude::*;

/// Logits that one thread takes at a time.
const PIECE: usize = 4096;

/// `Σ p (ln p − ln q)` in nats, where p is the `reference`'s distribution and q the `model`'s, for one scored token.
pub fn kl_divergence(reference: &Output, model: &Output) -> Result<f64> {
    let [p, q] = [reference, model].map(|output| output.logits.as_deref().context("the back end kept no logits"));
    let (p, q) = (p?, q?);
    // The device's own log-sum-exp keeps the exponentials small. The sums below take out its rounding.
    let [p_shift, q_shift] = [(reference, p), (model, q)].map(|(output, logits)| logits[output.token as usize] - output.logprob);
    let pieces = p.par_chunks(PIECE).zip(q.par_chunks(PIECE)).map(|(p, q)| {
        p.iter().zip(q).fold([0.0; 3], |sums, (p, q)| {
            let (p, q) = (p - p_shift, q - q_shift);
            add(sums, [p.exp(), q.exp(), p.exp() * (p - q)].map(f64::from))
        })
    });
    let [p_total, q_total, gap] = Vec::from_par_iter(pieces).into_iter().fold([0.0; 3], add);
    // Rounding can leave it just below 0. Unlike `max`, this keeps a NaN.
    Ok((gap / p_total + (q_total / p_total).ln()).clamp(0.0, f64::INFINITY))
}

fn add(a: [f64; 3], b: [f64; 3]) -> [f64; 3] {
    std::array::from_fn(|at| a[at] + b[at])
}
