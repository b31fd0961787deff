//! The activation functions and their slopes, for a row of the table in `src/graph/activation.rs`.

use super::simd::exp;
use crate::graph::{Form, Formula};
use fearless_simd::{f32x16, prelude::*};
use std::f32::consts::{FRAC_1_SQRT_2, FRAC_2_SQRT_PI};

#[inline(always)]
pub fn activate<S: Simd>(x: f32x16<S>, f: Formula) -> f32x16<S> {
    match f.form {
        Form::Identity => x,
        Form::Swish => {
            let x = if let Some(limit) = f.limit { x.simd_gt(limit).select(f32x16::splat(x.simd, limit), x) } else { x };
            x * swish_factor(x, f)
        }
        Form::Erf => x * normal_cdf(x),
        Form::Sigmoid => sigmoid(x),
        Form::Tanh => tanh(x * f.linear) / f.linear,
    }
}

/// The derivative of [`activate`].
#[inline(always)]
pub fn slope<S: Simd>(x: f32x16<S>, f: Formula) -> f32x16<S> {
    match f.form {
        Form::Identity => f32x16::splat(x.simd, 1.0),
        // The derivative of `x · sigmoid(u)` is `sigmoid(u) + sigmoid′(u) · x u′`.
        Form::Swish => {
            let factor = swish_factor(x, f);
            let slope = (factor - factor * factor).mul_add(x * (x * (3.0 * f.cubic)).mul_add(x, f.linear), factor);
            if let Some(limit) = f.limit { x.simd_gt(limit).select(f32x16::splat(x.simd, 0.0), slope) } else { slope }
        }
        Form::Erf => (exp(x * x * -0.5) * (0.5 * FRAC_1_SQRT_2 * FRAC_2_SQRT_PI)).mul_add(x, normal_cdf(x)),
        Form::Sigmoid => sigmoid_slope(x),
        Form::Tanh => sigmoid_slope(x * (2.0 * f.linear)) * 4.0,
    }
}

/// `activation(gate) · up`
#[inline(always)]
pub fn gated<S: Simd>(gate: f32x16<S>, up: f32x16<S>, f: Formula) -> f32x16<S> {
    activate(gate, f) * clamped_up(up, f)
}

/// The gradient of [`gated`] for `gate`.
#[inline(always)]
pub fn gate_grad<S: Simd>(dy: f32x16<S>, gate: f32x16<S>, up: f32x16<S>, f: Formula) -> f32x16<S> {
    dy * slope(gate, f) * clamped_up(up, f)
}

/// The gradient of [`gated`] for `up`.
#[inline(always)]
pub fn up_grad<S: Simd>(dy: f32x16<S>, gate: f32x16<S>, up: f32x16<S>, f: Formula) -> f32x16<S> {
    let gradient = activate(gate, f) * dy;
    if let Some(limit) = f.limit { up.abs().simd_gt(limit).select(f32x16::splat(up.simd, 0.0), gradient) } else { gradient }
}

/// It compares and selects, since `min` and `max` would drop a NaN.
#[inline(always)]
fn clamped_up<S: Simd>(up: f32x16<S>, f: Formula) -> f32x16<S> {
    let Some(limit) = f.limit else { return up };
    up.abs().simd_gt(limit).select(f32x16::splat(up.simd, limit).copysign(up), up) + 1.0
}

#[inline(always)]
fn swish_factor<S: Simd>(x: f32x16<S>, f: Formula) -> f32x16<S> {
    sigmoid(x * (x * f.cubic).mul_add(x, f.linear))
}

#[inline(always)]
pub fn sigmoid<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let small = exp(-x.abs());
    x.simd_lt(0.0).select(small, f32x16::splat(x.simd, 1.0)) / (small + 1.0)
}

#[inline(always)]
fn sigmoid_slope<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let small = exp(-x.abs());
    small / ((small + 1.0) * (small + 1.0))
}

/// Near zero the exponential form cancels, so the Taylor series takes over.
#[inline(always)]
fn tanh<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let series = x * polynomial(x * x, [1.0, -1.0 / 3.0, 2.0 / 15.0, -17.0 / 315.0, 62.0 / 2835.0]);
    let small = exp(x.abs() * -2.0);
    x.abs().simd_lt(0.25).select(series, ((-small + 1.0) / (small + 1.0)).copysign(x))
}

/// Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf.
#[inline(always)]
fn normal_cdf<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let t = f32x16::splat(x.simd, 1.0) / x.abs().mul_add(0.327_591_1 * FRAC_1_SQRT_2, 1.0);
    let series = polynomial(t, [0.254_829_6, -0.284_496_72, 1.421_413_8, -1.453_152_1, 1.061_405_4]);
    let tail = t * series * exp(x * x * -0.5) * 0.5;
    x.simd_lt(0.0).select(tail, -tail + 1.0)
}

/// The coefficients start with that of x⁰.
#[inline(always)]
fn polynomial<S: Simd>(x: f32x16<S>, [a, b, c, d, e]: [f32; 5]) -> f32x16<S> {
    x.mul_add(e, d).mul_add(x, c).mul_add(x, b).mul_add(x, a)
}
