//! Fused cross-entropy: the output head, the loss and their gradients, a slice of rows at a time. Masked rows cost nothing.

use crate::{
    cpu::{
        activation::activate,
        buffer::{Buffer, carve, carved_bytes},
        linear::{Linear, LinearGrad, MatrixGrad},
        pool::Workers,
        simd::{dispatch, exp, log_sum_exp, update},
        weights::Matrix,
    },
    graph::{Activation, Batch, Math},
};
use fearless_simd::Simd;

/// Rows whose logits exist at once: enough that reading the head takes far less time than multiplying by it.
pub const SLICE: usize = 256;

pub struct CrossEntropy<'a> {
    pub x: &'a [f32],
    pub head: Matrix<'a>,
    pub soft_cap: Option<f32>,
    pub batch: &'a Batch,
    /// Gets each row's weighted loss.
    pub losses: &'a mut [f32],
    /// The gradient for `x`, unless only the loss is wanted.
    pub dx: Option<&'a mut [f32]>,
    /// The gradient for the head's weights, if they are trained.
    pub gradient: Option<&'a mut [f32]>,
}

impl CrossEntropy<'_> {
    /// What `staging` must hold for batches of `rows`.
    pub fn staging_bytes(rows: usize, vocabulary: usize, width: usize) -> usize {
        let rows = rows.min(SLICE);
        let products = Linear::staging_bytes(rows, width).max(MatrixGrad::staging_bytes(rows, vocabulary));
        carved_bytes::<f32>(rows * width) + carved_bytes::<f32>(rows * vocabulary) + products
    }

    /// Returns the loss.
    pub fn run(mut self, workers: &mut Workers, staging: &mut Buffer) -> f32 {
        let (Matrix { rows: vocabulary, cols: width, .. }, Batch { targets, weights, .. }) = (self.head, self.batch);
        let counted = Vec::from_iter((0..weights.len()).filter(|&row| weights[row] != 0.0));
        self.dx.iter_mut().for_each(|dx| dx.fill(0.0));
        self.losses.fill(0.0);
        let mut loss = 0.0;
        for rows in counted.chunks(counted.len().div_ceil(counted.len().div_ceil(SLICE).max(1)).max(1)) {
            let mut staging = staging.get_mut();
            let [x, logits] = [width, vocabulary].map(|width| carve::<f32>(&mut staging, rows.len() * width));
            let staging = bytemuck::cast_slice_mut(staging);
            for (x, row) in x.chunks_mut(width).zip(rows) {
                x.copy_from_slice(&self.x[row * width..][..width]);
            }
            Linear { x, weight: self.head, bias: None }.run(workers, Math::Exact, staging, logits);

            let (mut scored, level) = (Vec::from_iter(logits.chunks_mut(vocabulary).map(|logits| (logits, 0.0))), workers.level);
            let soft_cap = self.soft_cap;
            workers.pool.each(&mut scored, |at, (logits, loss), _| {
                let (target, weight) = (targets[rows[at]] as usize, weights[rows[at]]);
                *loss = dispatch!(level, simd => cross_entropy(simd, logits, soft_cap, target, weight));
            });
            loss += scored.iter().map(|(_, loss)| loss).sum::<f64>();
            rows.iter().zip(&scored).for_each(|(&row, (_, loss))| self.losses[row] = *loss as f32);

            if let Some(gradient) = &mut self.gradient {
                MatrixGrad { dy: logits, x: Matrix::of_floats(x, width) }.run(workers, staging, gradient);
            }
            if let Some(dx) = &mut self.dx {
                LinearGrad { dy: logits, weight: self.head }.run(workers, x);
                for (x, row) in x.chunks(width).zip(rows) {
                    dx[row * width..][..width].copy_from_slice(x);
                }
            }
        }
        loss as f32
    }
}

/// Returns the weighted loss, and replaces the logits with their gradient.
#[inline(always)]
fn cross_entropy<S: Simd>(simd: S, logits: &mut [f32], soft_cap: Option<f32>, target: usize, weight: f32) -> f64 {
    if let Some(f) = soft_cap.map(|cap| Activation::SoftCap(cap).formula()) {
        update(
            simd,
            logits,
            [],
            #[inline(always)]
            |logit, []| activate(logit, f),
        );
    }
    // The cap's slope is `1 − (capped / cap)²`, so the logits before it are not needed again.
    let inverse_cap = soft_cap.map_or(0.0, f32::recip);
    let target_slope = 1.0 - (logits[target] * inverse_cap).powi(2);
    let total = log_sum_exp(simd, logits);
    let loss = total - f64::from(logits[target]);
    // The log-sum-exp is split into two f32s, so that it keeps its precision beside large logits.
    let (high, low) = (total as f32, (total - f64::from(total as f32)) as f32);
    update(
        simd,
        logits,
        [],
        #[inline(always)]
        |logit, []| exp(logit - high - low) * ((logit * inverse_cap) * (logit * -inverse_cap) + 1.0) * weight,
    );
    logits[target] = (-loss).exp_m1() as f32 * target_slope * weight;
    loss * f64::from(weight)
}
