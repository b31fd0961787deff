//! The inner loops of a linear layer, in floats and in integers.
//!
//! The integer form multiplies int8 weights by 16-bit activations. On AVX2 that takes no more instructions than int8 by
//! int8, whose sums saturate unless signs are moved first, and it adds less error than the weights already have.

use crate::cpu::{
    number::Number,
    simd::{LANES, STRIP, multiply},
};
use bytemuck::{Pod, Zeroable, cast};
use fearless_simd::{f32x8, f32x16, i16x16, i16x32, i32x16, prelude::*};

/// Weights that are decoded together.
pub const GROUP: usize = 32;

pub trait Product: Number {
    /// [`GROUP`] weights in registers.
    type Group<S: Simd>: Copy;
    /// The same in memory.
    type Stored: Pod;

    /// Adds `weights · x` to some lanes of `sum`.
    fn dot<S: Simd>(weights: Self::Group<S>, x: &[Self; GROUP], sum: f32x8<S>) -> f32x8<S>;

    fn store<S: Simd>(weights: Self::Group<S>) -> Self::Stored;

    /// Multiplies rows of weights by a panel, which has a token in each lane and 32 bits of its numbers in each vector.
    /// `meanwhile` is called with the number of each group.
    fn strip<S: Simd>(
        simd: S,
        weights: [&[Self::Stored]; STRIP],
        panel: &[[f32; LANES]],
        meanwhile: impl Fn(usize),
    ) -> [f32x16<S>; STRIP];
}

impl Product for f32 {
    type Group<S: Simd> = [f32x8<S>; 4];
    type Stored = [[f32; 8]; 4];

    #[inline(always)]
    fn dot<S: Simd>(weights: [f32x8<S>; 4], x: &[f32; GROUP], mut sum: f32x8<S>) -> f32x8<S> {
        for (weights, &x) in weights.iter().zip(x.as_chunks::<8>().0) {
            sum = weights.mul_add(x, sum);
        }
        sum
    }

    #[inline(always)]
    fn store<S: Simd>([a, b, c, d]: [f32x8<S>; 4]) -> Self::Stored {
        [*a, *b, *c, *d]
    }

    #[inline(always)]
    fn strip<S: Simd>(
        simd: S,
        weights: [&[Self::Stored]; STRIP],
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
    /// The same in every lane.
    pub scale: f32x8<S>,
}

#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct StoredScaled {
    pairs: [i32; GROUP / 2],
    scale: f32,
}

impl Product for i16 {
    type Group<S: Simd> = Scaled<S>;
    type Stored = StoredScaled;

    #[inline(always)]
    fn dot<S: Simd>(Scaled { integers: [low, high], scale }: Scaled<S>, x: &[i16; GROUP], sum: f32x8<S>) -> f32x8<S> {
        let x = x.as_chunks::<16>().0;
        (low.pairwise_dot_product(x[0]) + high.pairwise_dot_product(x[1])).to_float::<f32x8<S>>().mul_add(scale, sum)
    }

    #[inline(always)]
    fn store<S: Simd>(Scaled { integers: [low, high], scale }: Scaled<S>) -> StoredScaled {
        StoredScaled { pairs: cast([*low, *high]), scale: scale[0] }
    }

    #[inline(always)]
    fn strip<S: Simd>(
        simd: S,
        mut weights: [&[StoredScaled]; STRIP],
        panel: &[[f32; LANES]],
        meanwhile: impl Fn(usize),
    ) -> [f32x16<S>; STRIP] {
        let panel = panel.as_chunks::<{ GROUP / 2 }>().0;
        for weights in &mut weights {
            *weights = &weights[..panel.len()];
        }
        let mut sums = [f32x16::splat(simd, 0.0); STRIP];
        for (group, x) in panel.iter().enumerate() {
            meanwhile(group);
            let mut exact = [i32x16::splat(simd, 0); STRIP];
            for (pair, x) in x.iter().enumerate() {
                let x: i16x32<S> = f32::widen(simd, x).bitcast();
                for r in 0..STRIP {
                    exact[r] += x.pairwise_dot_product(i32x16::splat(simd, weights[r][group].pairs[pair]).bitcast::<i16x32<S>>());
                }
            }
            for r in 0..STRIP {
                sums[r] = exact[r].to_float::<f32x16<S>>().mul_add(weights[r][group].scale, sums[r]);
            }
        }
        sums
    }
}
