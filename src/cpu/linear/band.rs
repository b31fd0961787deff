//! The matrix product for many rows of `x`: a band of weights is decoded once and multiplied by panel after panel.

use super::{
    decoder::{Decoder, blocks, zero_padded},
    product::{GROUP, Product},
};
use crate::cpu::{
    simd::{LANES, STRIP, prefetch, transpose},
    weights::Matrix,
};
use fearless_simd::Simd;

/// The most rows of weights in a band.
pub const BAND: usize = 8 * STRIP;

/// Fills the front of `band` and returns it. The last row repeats to make whole strips.
#[inline(always)]
pub fn decode<'a, S: Simd, D: Decoder<B>, const B: usize>(
    simd: S,
    weights: Matrix,
    band: &'a mut [<D::Number as Product>::Stored],
) -> &'a [<D::Number as Product>::Stored] {
    let groups = weights.cols.div_ceil(GROUP);
    let band = &mut band[..weights.rows.next_multiple_of(STRIP) * groups];
    for (row, decoded) in band.chunks_mut(groups).enumerate() {
        let (blocks, rest) = blocks::<B>(weights, row.min(weights.rows - 1));
        for (block, decoded) in blocks.iter().zip(&mut *decoded) {
            prefetch(simd, block.as_ptr().wrapping_add(2048), B);
            *decoded = D::Number::store(D::decode(simd, block));
        }
        if !rest.is_empty() {
            decoded[blocks.len()] = D::Number::store(D::decode(simd, &zero_padded(rest)));
        }
    }
    band
}

/// Gives the products of each of the panel's rows. Meanwhile it fetches the next band, of blocks of `B` bytes, from `next`.
#[inline(always)]
pub fn multiply<S: Simd, N: Product, const B: usize>(
    simd: S,
    band: &[N::Stored],
    panel: &[f32],
    next: Option<*const u8>,
    sums: &mut [[f32; BAND]; LANES],
) {
    let groups = size_of_val(panel) / (LANES * GROUP * size_of::<N>());
    let mut turned = [[0.0; LANES]; BAND];
    for (at, (strip, turned)) in band.chunks_exact(STRIP * groups).zip(turned.as_chunks_mut::<STRIP>().0).enumerate() {
        let sums = N::strip(
            simd,
            std::array::from_fn(|row| &strip[row * groups..]),
            panel.as_chunks().0,
            #[inline(always)]
            |group| {
                if let Some(next) = next {
                    prefetch(simd, next.wrapping_add((at * groups + group) * STRIP * B), STRIP * B);
                }
            },
        );
        for (turned, sums) in turned.iter_mut().zip(sums) {
            *turned = *sums;
        }
    }
    transpose(simd, turned.as_flattened(), LANES, sums.as_flattened_mut());
}
