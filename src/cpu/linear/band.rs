//! The matrix product for many rows of `x`: a band of weights is decoded once and multiplied by panel after panel.

use super::{
    dots::Results,
    product::{Product, Scaling},
};
use crate::cpu::simd::{LANES, STRIP, prefetch, transpose, update};
use fearless_simd::Simd;

/// The most rows of weights in a band.
pub const BAND: usize = 8 * STRIP;

/// Decoded rows of weights.
pub struct Band<'a, N: Product> {
    pub weights: &'a [N::Stored],
    /// In each row.
    pub groups: usize,
    pub scaling: Scaling,
}

impl<N: Product> Band<'_, N> {
    /// Multiplies by each of the panel's rows. Meanwhile it fetches the `next` band's bytes.
    #[inline(always)]
    pub fn multiply<S: Simd>(&self, simd: S, panel: &[f32], next: &[u8], results: Results) {
        let (groups, mut turned) = (self.groups, [[0.0; LANES]; BAND]);
        let share = next.len().div_ceil(BAND / STRIP * groups);
        for (at, (strip, turned)) in self.weights.chunks(STRIP * groups).zip(turned.as_chunks_mut::<STRIP>().0).enumerate() {
            let sums = N::strip(
                simd,
                // The last row repeats to make a whole strip.
                std::array::from_fn(|row| &strip[(row * groups).min(strip.len() - groups)..][..groups]),
                self.scaling,
                panel.as_chunks().0,
                #[inline(always)]
                |group| prefetch(simd, next.as_ptr().wrapping_add((at * groups + group) * share), share),
            );
            for (turned, sums) in turned.iter_mut().zip(sums) {
                *turned = *sums;
            }
        }
        let (Results { y, first: [top, left], scales, bias }, mut sums) = (results, [[0.0; BAND]; LANES]);
        transpose(simd, turned.as_flattened(), LANES, sums.as_flattened_mut());
        for (row, (sums, &scale)) in (top..).zip(sums.iter().zip(scales)) {
            update(
                simd,
                &mut y.row(row)[left..][..self.weights.len() / groups],
                [sums, bias.unwrap_or(&[0.0; BAND])],
                #[inline(always)]
                |_, [sum, bias]| sum * scale + bias,
            );
        }
    }
}
