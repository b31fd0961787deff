//! One decoder for each weight type. Both kinds of product are built on these.

use super::product::{GROUP, Product, Scaled};
use crate::{
    cpu::{simd::widen_halves, weights::Matrix},
    tensor::Q8_BLOCK_BYTES,
};
use fearless_simd::{Simd, f32x8, i8x32, prelude::*, u8x16, u8x32, u16x8, u16x16};
use std::marker::PhantomData;

/// Reads [`GROUP`] weights from a block of `BYTES` with any alignment.
pub trait Decoder<const BYTES: usize> {
    /// What the weights are multiplied as.
    type Number: Product;

    fn decode<S: Simd>(simd: S, block: &[u8; BYTES]) -> <Self::Number as Product>::Group<S>;
}

/// A row's whole blocks, and the bytes that are left.
#[inline(always)]
pub fn blocks<const BYTES: usize>(weights: Matrix<'_>, row: usize) -> (&[[u8; BYTES]], &[u8]) {
    let pitch = weights.pitch();
    weights.bytes[row * pitch..][..pitch].as_chunks()
}

#[cold]
pub fn zero_padded<const BYTES: usize>(rest: &[u8]) -> [u8; BYTES] {
    let mut block = [0; BYTES];
    block[..rest.len()].copy_from_slice(rest);
    block
}

pub struct F32;
pub struct F16;
pub struct Bf16;
pub struct Q8;
/// A type of integers with a scale, as floats.
pub struct Dequantized<D>(PhantomData<D>);

impl Decoder<{ 4 * GROUP }> for F32 {
    type Number = f32;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; 4 * GROUP]) -> [f32x8<S>; 4] {
        quarters(
            #[inline(always)]
            |at| u8x32::from_slice(simd, &block[32 * at..][..32]).bitcast(),
        )
    }
}

impl Decoder<{ 2 * GROUP }> for F16 {
    type Number = f32;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; 2 * GROUP]) -> [f32x8<S>; 4] {
        quarters(
            #[inline(always)]
            |at| widen_halves(u8x16::from_slice(simd, &block[16 * at..][..16]).bitcast()),
        )
    }
}

impl Decoder<{ 2 * GROUP }> for Bf16 {
    type Number = f32;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; 2 * GROUP]) -> [f32x8<S>; 4] {
        let (a, b) = u8x32::from_slice(simd, &block[..32]).bitcast::<u16x16<S>>().widen();
        let (c, d) = u8x32::from_slice(simd, &block[32..]).bitcast::<u16x16<S>>().widen();
        [(a << 16).bitcast(), (b << 16).bitcast(), (c << 16).bitcast(), (d << 16).bitcast()]
    }
}

impl Decoder<Q8_BLOCK_BYTES> for Q8 {
    type Number = i16;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; Q8_BLOCK_BYTES]) -> Scaled<S> {
        Scaled {
            integers: u8x32::from_slice(simd, &block[2..]).bitcast::<i8x32<S>>().widen().into(),
            scale: widen_halves(u16x8::splat(simd, u16::from_le_bytes([block[0], block[1]]))),
        }
    }
}

impl<const BYTES: usize, D: Decoder<BYTES, Number = i16>> Decoder<BYTES> for Dequantized<D> {
    type Number = f32;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; BYTES]) -> [f32x8<S>; 4] {
        let Scaled { integers: [low, high], scale } = D::decode(simd, block);
        let ((a, b), (c, d)) = (low.widen(), high.widen());
        quarters(
            #[inline(always)]
            |at| [a, b, c, d][at].to_float::<f32x8<S>>() * scale,
        )
    }
}

#[inline(always)]
fn quarters<T>(quarter: impl Fn(usize) -> T) -> [T; 4] {
    [quarter(0), quarter(1), quarter(2), quarter(3)]
}
