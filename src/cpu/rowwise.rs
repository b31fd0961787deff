//! The ops that work on each row by itself.

use super::{
    Workers,
    simd::{exp, sum, update},
};
use crate::graph::{Pairing, Rope};
use fearless_simd::{dispatch, f32x16, prelude::*};

/// Elements that are worth handing to another thread.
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
    /// `turns` has each row's [`Rope::turns`].
    Rope {
        x: &'a [f32],
        rope: &'a Rope,
        turns: &'a [[f32; 2]],
    },
    Gelu {
        x: &'a [f32],
    },
    GatedSilu {
        gate: &'a [f32],
        up: &'a [f32],
    },
    Add {
        a: &'a [f32],
        b: &'a [f32],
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
            Self::Rope { x, rope, turns } => {
                let pairs = rope.frequencies.len();
                turn(&x[at], rope.pairing, &turns[row * pairs..][..pairs], y);
            }
            Self::Gelu { x } => update(
                simd,
                y,
                [&x[at]],
                #[inline(always)]
                |_, [x]| gelu(x),
            ),
            Self::GatedSilu { gate, up } => update(
                simd,
                y,
                [&gate[at.clone()], &up[at]],
                #[inline(always)]
                |_, [gate, up]| gate * sigmoid(gate) * up,
            ),
            Self::Add { a, b } => {
                for ((y, a), b) in y.iter_mut().zip(&a[at.clone()]).zip(&b[at]) {
                    *y = a + b;
                }
            }
        }
    }
}

#[inline(always)]
fn norm<S: Simd>(simd: S, x: &[f32], gain: &[f32], bias: Option<&[f32]>, eps: f32, y: &mut [f32]) {
    let width = x.len() as f64;
    let mean = if bias.is_some() { (sum(simd, x, 0.0, |x| x) / width) as f32 } else { 0.0 };
    let squares = sum(
        simd,
        x,
        mean,
        #[inline(always)]
        |x| (x - mean) * (x - mean),
    );
    // Squares that overflow would scale the row to zeros and hide the fault.
    let scale = if squares.is_finite() { (squares / width + f64::from(eps)).sqrt().recip() as f32 } else { f32::NAN };
    for ((y, x), gain) in y.iter_mut().zip(x).zip(gain) {
        *y = (x - mean) * scale * gain;
    }
    for (y, bias) in y.iter_mut().zip(bias.unwrap_or_default()) {
        *y += bias;
    }
}

#[inline(always)]
fn turn(x: &[f32], pairing: Pairing, turns: &[[f32; 2]], y: &mut [f32]) {
    let rotate = |[u, v]: [f32; 2], [cos, sin]: [f32; 2]| [u * cos - v * sin, u * sin + v * cos];
    for (x, y) in x.chunks_exact(2 * turns.len()).zip(y.chunks_exact_mut(2 * turns.len())) {
        match pairing {
            Pairing::Interleaved => {
                for ((y, &x), &turn) in y.as_chunks_mut().0.iter_mut().zip(x.as_chunks().0).zip(turns) {
                    *y = rotate(x, turn);
                }
            }
            Pairing::HalfSplit => {
                let ((u, v), (new_u, new_v)) = (x.split_at(turns.len()), y.split_at_mut(turns.len()));
                for (((new_u, new_v), (&u, &v)), &turn) in new_u.iter_mut().zip(new_v).zip(u.iter().zip(v)).zip(turns) {
                    [*new_u, *new_v] = rotate([u, v], turn);
                }
            }
        }
    }
}

/// `½(1 + tanh z)` is `sigmoid(2z)`.
#[inline(always)]
fn gelu<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    const SLOPE: f32 = std::f32::consts::FRAC_2_SQRT_PI * std::f32::consts::SQRT_2;
    x * sigmoid(x * (x * x).mul_add(SLOPE * 0.044715, SLOPE))
}

#[inline(always)]
fn sigmoid<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    let small = exp(-x.abs());
    x.simd_lt(0.0).select(small, f32x16::splat(x.simd, 1.0)) / (small + 1.0)
}
