//! The inner loops of a linear layer, in floats and in integers.
//!
//! The integer form multiplies packed weights by 16-bit activations. On AVX2 that takes no more instructions than int8 by
//! int8, whose sums saturate unless signs are moved first, and it adds less error than the weights already have.

use crate::cpu::{
    number::Number,
    simd::{LANES, STRIP, multiply},
};
use bytemuck::{Pod, Zeroable, cast_slice_mut};
use fearless_simd::{f32x8, f32x16, i16x16, i16x32, i32x16, prelude::*};

/// Weights that are decoded together.
pub const GROUP: usize = 32;
/// The 32-bit words in a group of integers.
const PAIRS: usize = GROUP / 2;

/// How a type's integers become weights.
#[derive(Clone, Copy)]
pub struct Scaling {
    /// The halves of a group have different scales.
    pub split: bool,
    /// Each group has an offset.
    pub offsets: bool,
}

pub trait Product: Number {
    /// [`GROUP`] weights in registers.
    type Group<S: Simd>: Copy;
    /// The same in memory.
    type Stored: Pod;

    /// The 32-bit words in a staged row of `x`.
    fn words(groups: usize) -> usize;

    /// Fills a staged row, and returns what to multiply its products by.
    fn stage<S: Simd>(simd: S, x: &[f32], groups: usize, row: &mut [f32]) -> f32;

    /// Adds `weights · x` to some lanes of `sum`.
    fn dot<S: Simd>(weights: Self::Group<S>, split: bool, x: &[Self; GROUP], sum: f32x8<S>) -> f32x8<S>;

    fn floats<S: Simd>(weights: Self::Group<S>) -> [f32x8<S>; 4];

    /// Multiplies rows of weights by a panel, which has a token in each lane and 32 bits of its numbers in each vector.
    /// `meanwhile` is called with the number of each group.
    fn strip<S: Simd>(
        simd: S,
        weights: [&[Self::Stored]; STRIP],
        scaling: Scaling,
        panel: &[[f32; LANES]],
        meanwhile: impl Fn(usize),
    ) -> [f32x16<S>; STRIP];
}

impl Product for f32 {
    type Group<S: Simd> = [f32x8<S>; 4];
    type Stored = [[f32; 8]; 4];

    fn words(groups: usize) -> usize {
        groups * GROUP
    }

    #[inline(always)]
    fn stage<S: Simd>(simd: S, x: &[f32], _: usize, row: &mut [f32]) -> f32 {
        Self::narrow(simd, x, row)
    }

    #[inline(always)]
    fn dot<S: Simd>(weights: [f32x8<S>; 4], _: bool, x: &[f32; GROUP], mut sum: f32x8<S>) -> f32x8<S> {
        for (weights, &x) in weights.iter().zip(x.as_chunks::<8>().0) {
            sum = weights.mul_add(x, sum);
        }
        sum
    }

    #[inline(always)]
    fn floats<S: Simd>(weights: [f32x8<S>; 4]) -> [f32x8<S>; 4] {
        weights
    }

    #[inline(always)]
    fn strip<S: Simd>(
        simd: S,
        weights: [&[Self::Stored]; STRIP],
        _: Scaling,
        panel: &[[f32; LANES]],
        meanwhile: impl Fn(usize),
    ) -> [f32x16<S>; STRIP] {
        let mut sums = [f32x16::splat(simd, 0.0); STRIP];
        for (group, x) in panel.as_chunks::<GROUP>().0.iter().enumerate() {
            meanwhile(group);
            sums = multiply(
                sums,
                std::array::from_fn(|r| weights[r][group].as_flattened()),
                GROUP,
                #[inline(always)]
                |k| f32::widen(simd, &x[k]),
            );
        }
        sums
    }
}

#[derive(Clone, Copy)]
pub struct Scaled<S: Simd> {
    pub integers: [i16x16<S>; 2],
    /// One for each half, the same in every lane.
    pub scales: [f32x8<S>; 2],
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct StoredScaled {
    pub pairs: [i32; PAIRS],
    pub scales: [f32; 2],
    pub offset: f32,
}

impl Product for i16 {
    type Group<S: Simd> = Scaled<S>;
    type Stored = StoredScaled;

    /// After the numbers comes each group's sum, which an offset multiplies. Eight can be read from any of them on.
    fn words(groups: usize) -> usize {
        groups * PAIRS + (groups + 7).next_multiple_of(LANES)
    }

    #[inline(always)]
    fn stage<S: Simd>(simd: S, x: &[f32], groups: usize, row: &mut [f32]) -> f32 {
        let (numbers, totals) = row.split_at_mut(groups * PAIRS);
        let numbers = cast_slice_mut(numbers);
        let scale = Self::narrow(simd, x, numbers);
        for (total, group) in totals.iter_mut().zip(numbers.as_chunks::<GROUP>().0) {
            *total = i16x32::load_array_ref(simd, group).pairwise_widening_add().reduce_sum() as f32;
        }
        totals[groups..].fill(0.0);
        scale
    }

    #[inline(always)]
    fn dot<S: Simd>(Scaled { integers, scales }: Scaled<S>, split: bool, x: &[i16; GROUP], sum: f32x8<S>) -> f32x8<S> {
        let x = x.as_chunks::<16>().0;
        let (low, high) = (integers[0].pairwise_dot_product(x[0]), integers[1].pairwise_dot_product(x[1]));
        if split {
            sum + low.to_float::<f32x8<S>>().mul_add(scales[0], high.to_float::<f32x8<S>>() * scales[1])
        } else {
            (low + high).to_float::<f32x8<S>>().mul_add(scales[0], sum)
        }
    }

    #[inline(always)]
    fn floats<S: Simd>(Scaled { integers: [low, high], scales: [first, second] }: Scaled<S>) -> [f32x8<S>; 4] {
        let ((a, b), (c, d)) = (low.widen(), high.widen());
        [
            first * a.to_float::<f32x8<S>>(),
            first * b.to_float::<f32x8<S>>(),
            second * c.to_float::<f32x8<S>>(),
            second * d.to_float::<f32x8<S>>(),
        ]
    }

    #[inline(always)]
    fn strip<S: Simd>(
        simd: S,
        weights: [&[StoredScaled]; STRIP],
        scaling: Scaling,
        panel: &[[f32; LANES]],
        meanwhile: impl Fn(usize),
    ) -> [f32x16<S>; STRIP] {
        let (panel, totals) = panel.split_at(weights[0].len() * PAIRS);
        let mut sums = if scaling.split {
            integer_strip::<S, 2>(simd, weights, panel.as_chunks().0, meanwhile)
        } else {
            integer_strip::<S, 1>(simd, weights, panel.as_chunks().0, meanwhile)
        };
        if scaling.offsets {
            for (group, total) in totals[..weights[0].len()].iter().enumerate() {
                for r in 0..STRIP {
                    sums[r] = f32::widen(simd, total).mul_add(weights[r][group].offset, sums[r]);
                }
            }
        }
        sums
    }
}

/// Each group has `PARTS` scales.
#[inline(always)]
fn integer_strip<S: Simd, const PARTS: usize>(
    simd: S,
    mut weights: [&[StoredScaled]; STRIP],
    panel: &[[[f32; LANES]; PAIRS]],
    meanwhile: impl Fn(usize),
) -> [f32x16<S>; STRIP] {
    for weights in &mut weights {
        *weights = &weights[..panel.len()];
    }
    let mut sums = [f32x16::splat(simd, 0.0); STRIP];
    for (group, x) in panel.iter().enumerate() {
        meanwhile(group);
        for part in 0..PARTS {
            let mut exact = [i32x16::splat(simd, 0); STRIP];
            for (pair, x) in (part * PAIRS / PARTS..).zip(&x[part * PAIRS / PARTS..][..PAIRS / PARTS]) {
                let x: i16x32<S> = f32::widen(simd, x).bitcast();
                for r in 0..STRIP {
                    exact[r] += x.pairwise_dot_product(i32x16::splat(simd, weights[r][group].pairs[pair]).bitcast::<i16x32<S>>());
                }
            }
            for r in 0..STRIP {
                sums[r] = exact[r].to_float::<f32x16<S>>().mul_add(weights[r][group].scales[part], sums[r]);
            }
        }
    }
    sums
}
