//! The ops that work on each row by itself.

use super::{
    pool::Workers,
    simd::{dispatch, exp, sum, update},
};
use crate::graph::{Activation, Formula};
use fearless_simd::{f32x16, prelude::*};

/// The fewest elements that are worth handing to another thread.
const TASK: usize = 8192;

/// Inputs are `[rows, width]`, like the result.
#[derive(Clone, Copy)]
pub enum Rowwise<'a> {
    Norm {
        x: &'a [f32],
        gain: &'a [f32],
        bias: Option<&'a [f32]>,
        eps: f32,
    },
    Activate {
        x: &'a [f32],
        activation: Activation,
    },
    Gated {
        gate: &'a [f32],
        up: &'a [f32],
        activation: Activation,
    },
    Add {
        a: &'a [f32],
        b: &'a [f32],
    },
    NormGrad {
        dy: &'a [f32],
        x: &'a [f32],
        gain: &'a [f32],
        centred: bool,
        eps: f32,
    },
    /// `dy` times the normed `x`, whose heads are `size` wide.
    GainTerm {
        dy: &'a [f32],
        x: &'a [f32],
        size: usize,
        centred: bool,
        eps: f32,
    },
    ActivateGrad {
        dy: &'a [f32],
        x: &'a [f32],
        activation: Activation,
    },
    GateGrad {
        dy: &'a [f32],
        gate: &'a [f32],
        up: &'a [f32],
        activation: Activation,
    },
    /// Its inputs are `size` times as wide as its result.
    HeadDots {
        a: &'a [f32],
        b: &'a [f32],
        size: usize,
    },
}

impl Rowwise<'_> {
    pub fn run(self, Workers { level, pool }: &mut Workers, y: &mut [f32], width: usize) {
        pool.tiles(y, width, [TASK.div_ceil(width), width], |mut tile, _| {
            dispatch!(*level, simd => for row in tile.rows() {
                self.row(simd, row, tile.row(row));
            });
        });
    }

    #[inline(always)]
    fn row<S: Simd>(self, simd: S, row: usize, y: &mut [f32]) {
        let at = row * y.len()..(row + 1) * y.len();
        match self {
            Self::Norm { x, gain, bias, eps } => {
                for (x, y) in x[at].chunks(gain.len()).zip(y.chunks_mut(gain.len())) {
                    norm(simd, x, gain, bias, eps, y);
                }
            }
            Self::Activate { x, activation } => update(
                simd,
                y,
                [&x[at]],
                #[inline(always)]
                |_, [x]| x * gate_of(x, activation),
            ),
            Self::Gated { gate, up, activation } => update(
                simd,
                y,
                [&gate[at.clone()], &up[at]],
                #[inline(always)]
                |_, [gate, up]| gate * gate_of(gate, activation) * up,
            ),
            Self::Add { a, b } => {
                for ((y, a), b) in y.iter_mut().zip(&a[at.clone()]).zip(&b[at]) {
                    *y = a + b;
                }
            }
            Self::NormGrad { dy, x, gain, centred, eps } => {
                for (first, dx) in at.step_by(gain.len()).zip(y.chunks_mut(gain.len())) {
                    norm_grad(simd, &dy[first..], &x[first..][..gain.len()], gain, centred, eps, dx);
                }
            }
            Self::GainTerm { dy, x, size, centred, eps } => {
                for (first, y) in at.step_by(size).zip(y.chunks_mut(size)) {
                    let (mean, scale) = moments(simd, &x[first..][..size], centred, eps);
                    for ((y, x), dy) in y.iter_mut().zip(&x[first..]).zip(&dy[first..]) {
                        *y = (x - mean) * scale * dy;
                    }
                }
            }
            Self::ActivateGrad { dy, x, activation } => update(
                simd,
                y,
                [&dy[at.clone()], &x[at]],
                #[inline(always)]
                |_, [dy, x]| dy * slope(x, activation),
            ),
            Self::GateGrad { dy, gate, up, activation } => update(
                simd,
                y,
                [&dy[at.clone()], &gate[at.clone()], &up[at]],
                #[inline(always)]
                |_, [dy, gate, up]| dy * slope(gate, activation) * up,
            ),
            Self::HeadDots { a, b, size } => {
                for (head, y) in at.zip(y) {
                    *y = a[head * size..][..size].iter().zip(&b[head * size..]).map(|(a, b)| a * b).sum();
                }
            }
        }
    }
}

/// Returns the mean (0 unless `centred`) and the reciprocal standard deviation that a norm applies to `x`.
#[inline(always)]
fn moments<S: Simd>(simd: S, x: &[f32], centred: bool, eps: f32) -> (f32, f32) {
    let width = x.len() as f64;
    let mean = if centred { average(simd, x) } else { 0.0 };
    let squares = sum(
        simd,
        x,
        mean,
        #[inline(always)]
        |x| (x - mean) * (x - mean),
    );
    // Squares that overflow would scale the row to zeros and hide the fault.
    (mean, if squares.is_finite() { (squares / width + f64::from(eps)).sqrt().recip() as f32 } else { f32::NAN })
}

#[inline(always)]
fn average<S: Simd>(simd: S, x: &[f32]) -> f32 {
    (sum(simd, x, 0.0, |x| x) / x.len() as f64) as f32
}

#[inline(always)]
fn norm<S: Simd>(simd: S, x: &[f32], gain: &[f32], bias: Option<&[f32]>, eps: f32, y: &mut [f32]) {
    let (mean, scale) = moments(simd, x, bias.is_some(), eps);
    for ((y, x), gain) in y.iter_mut().zip(x).zip(gain) {
        *y = (x - mean) * scale * gain;
    }
    for (y, bias) in y.iter_mut().zip(bias.unwrap_or_default()) {
        *y += bias;
    }
}

/// With `n` the normed `x` and `g = dy · gain`: `dx = scale · (g − mean(g) − n · mean(g n))`. An RMS norm lacks `mean(g)`.
#[inline(always)]
fn norm_grad<S: Simd>(simd: S, dy: &[f32], x: &[f32], gain: &[f32], centred: bool, eps: f32, dx: &mut [f32]) {
    let (mean, scale) = moments(simd, x, centred, eps);
    for (((dx, x), dy), gain) in dx.iter_mut().zip(x).zip(dy).zip(gain) {
        *dx = dy * gain * ((x - mean) * scale);
    }
    let along = average(simd, dx);
    for ((dx, dy), gain) in dx.iter_mut().zip(dy).zip(gain) {
        *dx = dy * gain;
    }
    let shift = if centred { average(simd, dx) } else { 0.0 };
    for (dx, x) in dx.iter_mut().zip(x) {
        *dx = scale * (*dx - shift - (x - mean) * scale * along);
    }
}

/// What an activation multiplies `x` by.
#[inline(always)]
fn gate_of<S: Simd>(x: f32x16<S>, activation: Activation) -> f32x16<S> {
    let Formula { linear, cubic, .. } = activation.formula();
    sigmoid(x * (x * cubic).mul_add(x, linear))
}

/// The derivative of `x · sigmoid(u)` is `sigmoid(u) + sigmoid′(u) · x u′`.
#[inline(always)]
fn slope<S: Simd>(x: f32x16<S>, activation: Activation) -> f32x16<S> {
    let (Formula { linear, cubic, .. }, gate) = (activation.formula(), gate_of(x, activation));
    (gate - gate * gate).mul_add(x * (x * (3.0 * cubic)).mul_add(x, linear), gate)
}

#[inline(always)]
fn sigmoid<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let small = exp(-x.abs());
    x.simd_lt(0.0).select(small, f32x16::splat(x.simd, 1.0)) / (small + 1.0)
}
