//! The element types of a row of activations: f32, or integers of 16 or 8 bits with one scale for the row.
//!
//! The integers cannot overflow, whatever the row's size, and 16 bits of them keep more of its large values than f16 does.

use super::simd::{LANES, bounds};
use bytemuck::Pod;
use fearless_simd::{f32x16, i8x16, i16x16, i32x16, prelude::*};

pub trait Element: Pod + Send + Sync {
    /// Stores `row`, then zeros up to the end of `out`, which is whole vectors long. Returns what to multiply the numbers by.
    fn narrow<S: Simd>(simd: S, row: &[f32], out: &mut [Self]) -> f32;

    fn widen<S: Simd>(simd: S, numbers: &[Self; LANES]) -> f32x16<S>;
}

impl Element for f32 {
    #[inline(always)]
    fn narrow<S: Simd>(_: S, row: &[f32], out: &mut [f32]) -> f32 {
        out[..row.len()].copy_from_slice(row);
        out[row.len()..].fill(0.0);
        1.0
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, numbers: &[f32; LANES]) -> f32x16<S> {
        f32x16::load_array_ref(simd, numbers)
    }
}

impl Element for i16 {
    #[inline(always)]
    fn narrow<S: Simd>(simd: S, row: &[f32], out: &mut [i16]) -> f32 {
        round_to(simd, row, i16::MAX, out)
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, numbers: &[i16; LANES]) -> f32x16<S> {
        let (low, high) = i16x16::load_array_ref(simd, numbers).widen();
        low.combine(high).to_float()
    }
}

impl Element for i8 {
    #[inline(always)]
    fn narrow<S: Simd>(simd: S, row: &[f32], out: &mut [i8]) -> f32 {
        let scale = abs_max(simd, row) / f32::from(i8::MAX);
        out.iter_mut().zip(row).for_each(|(out, x)| *out = (x / scale).round_ties_even() as i8);
        out[row.len()..].fill(0);
        scale
    }

    #[inline(always)]
    fn widen<S: Simd>(simd: S, numbers: &[i8; LANES]) -> f32x16<S> {
        let (low, high) = i8x16::load_array_ref(simd, numbers).widen();
        let (low, high) = low.combine(high).widen();
        low.combine(high).to_float()
    }
}

/// The largest magnitude, kept above zero. It is NaN if any value is not finite.
#[inline(always)]
fn abs_max<S: Simd>(simd: S, row: &[f32]) -> f32 {
    bounds(simd, row).map_or(f32::NAN, |(least, greatest)| greatest.max(-least).max(1e-30))
}

/// As [`Element::narrow`], with the row's largest magnitude mapped to `largest`. The scale is NaN if any value is not finite.
#[inline(always)]
pub fn round_to<S: Simd>(simd: S, row: &[f32], largest: i16, out: &mut [i16]) -> f32 {
    let abs_max = abs_max(simd, row);
    let inverse = f32::from(largest) / abs_max;
    let (whole, rest) = row.as_chunks::<LANES>();
    let mut last = [0.0; LANES];
    last[..rest.len()].copy_from_slice(rest);
    for (at, out) in out.as_chunks_mut::<LANES>().0.iter_mut().enumerate() {
        let values = whole.get(at).unwrap_or(if at == whole.len() { &last } else { &[0.0; LANES] });
        let (low, high) = (f32::widen(simd, values) * inverse).round_ties_even().to_int::<i32x16<S>>().split();
        *out = *low.saturating_narrow(high);
    }
    abs_max / f32::from(largest)
}
