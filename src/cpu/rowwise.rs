//! The ops that work on each row by itself.

use super::{
    activation::{activate, gate_grad, gated, slope, up_grad},
    pool::Workers,
    simd::{dispatch, sum, update},
};
use crate::graph::{Activation, ColumnMap, Norm};
use fearless_simd::{f32x16, prelude::*};

/// Inputs are `[rows, width]`, like the result.
#[derive(Clone, Copy)]
pub enum Rowwise<'a> {
    /// `gain` and `bias` are the values of the norm's weights.
    Norm {
        x: &'a [f32],
        norm: Norm,
        gain: Option<&'a [f32]>,
        bias: Option<&'a [f32]>,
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
    /// There is one factor, or one for each column.
    Scale {
        x: &'a [f32],
        factors: &'a [f32],
    },
    /// Its input is `x_width` wide.
    Columns {
        x: &'a [f32],
        x_width: usize,
        map: ColumnMap,
    },
    NormGrad {
        dy: &'a [f32],
        x: &'a [f32],
        norm: Norm,
        gain: Option<&'a [f32]>,
    },
    /// `dy` times the normed `x`.
    GainTerm {
        dy: &'a [f32],
        x: &'a [f32],
        norm: Norm,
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
    UpGrad {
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
        pool.rows(y, width, |mut tile, _| {
            dispatch!(*level, simd => for row in tile.rows() {
                self.row(simd, row, tile.row(row));
            });
        });
    }

    #[inline(always)]
    fn row<S: Simd>(self, simd: S, row: usize, y: &mut [f32]) {
        let at = row * y.len()..(row + 1) * y.len();
        match self {
            Self::Norm { x, norm, gain, bias } => {
                for (x, y) in x[at].chunks(norm.size).zip(y.chunks_mut(norm.size)) {
                    normalize(simd, x, norm, gain, bias, y);
                }
            }
            Self::Activate { x, activation } => {
                let f = activation.formula();
                map(
                    simd,
                    y,
                    [&x[at]],
                    #[inline(always)]
                    |[x]| activate(x, f),
                );
            }
            Self::Gated { gate, up, activation } => {
                let f = activation.formula();
                map(
                    simd,
                    y,
                    [&gate[at.clone()], &up[at]],
                    #[inline(always)]
                    |[gate, up]| gated(gate, up, f),
                );
            }
            Self::Add { a, b } => {
                for ((y, a), b) in y.iter_mut().zip(&a[at.clone()]).zip(&b[at]) {
                    *y = a + b;
                }
            }
            Self::Scale { x, factors: &[factor] } => y.iter_mut().zip(&x[at]).for_each(|(y, x)| *y = x * factor),
            Self::Scale { x, factors } => y.iter_mut().zip(&x[at]).zip(factors).for_each(|((y, x), factor)| *y = x * factor),
            Self::Columns { x, x_width, map } => map_columns(simd, &x[row * x_width..][..x_width], map, y),
            Self::NormGrad { dy, x, norm, gain } => {
                for (first, dx) in at.step_by(norm.size).zip(y.chunks_mut(norm.size)) {
                    norm_grad(simd, &dy[first..][..norm.size], &x[first..][..norm.size], norm, gain, dx);
                }
            }
            Self::GainTerm { dy, x, norm } => {
                for (first, y) in at.step_by(norm.size).zip(y.chunks_mut(norm.size)) {
                    let (mean, scale) = moments(simd, &x[first..][..norm.size], norm);
                    for ((y, x), dy) in y.iter_mut().zip(&x[first..]).zip(&dy[first..]) {
                        *y = (x - mean) * scale * dy;
                    }
                }
            }
            Self::ActivateGrad { dy, x, activation } => {
                let f = activation.formula();
                map(
                    simd,
                    y,
                    [&dy[at.clone()], &x[at]],
                    #[inline(always)]
                    |[dy, x]| dy * slope(x, f),
                );
            }
            Self::GateGrad { dy, gate, up, activation } => {
                let f = activation.formula();
                map(
                    simd,
                    y,
                    [&dy[at.clone()], &gate[at.clone()], &up[at]],
                    #[inline(always)]
                    |[dy, gate, up]| gate_grad(dy, gate, up, f),
                );
            }
            Self::UpGrad { dy, gate, up, activation } => {
                let f = activation.formula();
                map(
                    simd,
                    y,
                    [&dy[at.clone()], &gate[at.clone()], &up[at]],
                    #[inline(always)]
                    |[dy, gate, up]| up_grad(dy, gate, up, f),
                );
            }
            Self::HeadDots { a, b, size } => {
                for (head, y) in at.zip(y) {
                    *y = a[head * size..][..size].iter().zip(&b[head * size..]).map(|(a, b)| a * b).sum();
                }
            }
        }
    }
}

/// `y = f(inputs)`, element by element. It has a stack frame of its own: unoptimized, all of these in one overflow the stack.
#[inline(always)]
fn map<S: Simd, const N: usize>(simd: S, y: &mut [f32], inputs: [&[f32]; N], f: impl Fn([f32x16<S>; N]) -> f32x16<S>) {
    dispatch!(simd => update(simd, y, inputs, #[inline(always)] |_, inputs| f(inputs)));
}

/// Returns the mean (0 for an RMS norm) and the reciprocal standard deviation that a norm applies to `x`.
#[inline(always)]
fn moments<S: Simd>(simd: S, x: &[f32], Norm { bias, eps, .. }: Norm) -> (f32, f32) {
    let width = x.len() as f64;
    let mean = if bias.is_some() { average(simd, x) } else { 0.0 };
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
fn apply_gain(y: &mut [f32], gain: Option<&[f32]>, offset: f32) {
    match gain {
        Some(gain) => y.iter_mut().zip(gain).for_each(|(y, gain)| *y *= offset + gain),
        None => y.iter_mut().for_each(|y| *y *= offset),
    }
}

#[inline(always)]
fn normalize<S: Simd>(simd: S, x: &[f32], norm: Norm, gain: Option<&[f32]>, bias: Option<&[f32]>, y: &mut [f32]) {
    let (mean, scale) = moments(simd, x, norm);
    for (y, x) in y.iter_mut().zip(x) {
        *y = (x - mean) * scale;
    }
    apply_gain(y, gain, norm.offset);
    for (y, bias) in y.iter_mut().zip(bias.unwrap_or_default()) {
        *y += bias;
    }
}

/// With `n` the normed `x` and `g = dy · gain`: `dx = scale · (g − mean(g) − n · mean(g n))`. An RMS norm lacks `mean(g)`.
#[inline(always)]
fn norm_grad<S: Simd>(simd: S, dy: &[f32], x: &[f32], norm: Norm, gain: Option<&[f32]>, dx: &mut [f32]) {
    let (mean, scale) = moments(simd, x, norm);
    for ((dx, x), dy) in dx.iter_mut().zip(x).zip(dy) {
        *dx = dy * ((x - mean) * scale);
    }
    apply_gain(dx, gain, norm.offset);
    let along = average(simd, dx);
    dx.copy_from_slice(dy);
    apply_gain(dx, gain, norm.offset);
    let shift = if norm.bias.is_some() { average(simd, dx) } else { 0.0 };
    for (dx, x) in dx.iter_mut().zip(x) {
        *dx = scale * (*dx - shift - (x - mean) * scale * along);
    }
}

#[inline(always)]
fn map_columns<S: Simd>(simd: S, x: &[f32], map: ColumnMap, y: &mut [f32]) {
    let width = y.len();
    match map {
        ColumnMap::Slice(start) => y.copy_from_slice(&x[start..][..width]),
        ColumnMap::Pad(start) => {
            y.fill(0.0);
            y[start..][..x.len()].copy_from_slice(x);
        }
        ColumnMap::Repeat => y.chunks_mut(width / x.len()).zip(x).for_each(|(head, &x)| head.fill(x)),
        ColumnMap::SumHeads => {
            for (y, head) in y.iter_mut().zip(x.chunks(x.len() / width)) {
                *y = sum(simd, head, 0.0, |x| x) as f32;
            }
        }
    }
}
