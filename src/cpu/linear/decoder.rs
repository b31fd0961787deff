//! One decoder for each weight type. Every product is built on these.

use super::product::{GROUP, Product, Scaled};
use crate::cpu::simd::widen_halves;
use fearless_simd::{Simd, f32x8, i8x16, i8x32, i16x16, prelude::*, u8x16, u8x32, u16x8, u16x16, u32x4};
use std::hint::black_box;

/// Reads a block of `BYTES` with any alignment.
pub trait Decoder<const BYTES: usize> {
    /// What the weights are multiplied as.
    type Number: Product;
    /// Groups of [`GROUP`] weights in a block, at most 8.
    const GROUPS: usize = 1;
    /// The halves of a group have different scales.
    const SPLIT: bool = false;
    /// A row may end inside a block.
    const RAGGED: bool = size_of::<Self::Number>() == size_of::<f32>();

    /// Calls `each` with every group and its number. If the type has offsets, it returns what to add to the weights of
    /// group g in lane g, and zeros in the other lanes.
    fn decode<S: Simd>(simd: S, block: &[u8; BYTES], each: impl FnMut(usize, Group<Self::Number, S>)) -> Option<f32x8<S>>;
}

pub type Group<N, S> = <N as Product>::Group<S>;

pub struct F32;
pub struct F16;
pub struct Bf16;
pub struct Q8;
/// For blocks of whole groups.
pub struct Int8;
/// Two blocks of half a group.
pub struct Int8Pair;
/// Q4_0, Q4_1, Q5_0 and Q5_1, which their sizes tell apart.
pub struct Nibbles;
/// Q4_K and Q5_K, likewise.
pub struct NibbleRuns;
pub struct Q6K;

impl Decoder<{ 4 * GROUP }> for F32 {
    type Number = f32;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; 4 * GROUP], mut each: impl FnMut(usize, [f32x8<S>; 4])) -> Option<f32x8<S>> {
        let [a, b, c, d] = [bytes(simd, block), bytes(simd, &block[32..]), bytes(simd, &block[64..]), bytes(simd, &block[96..])];
        each(0, [a.bitcast(), b.bitcast(), c.bitcast(), d.bitcast()]);
        None
    }
}

impl Decoder<{ 2 * GROUP }> for F16 {
    type Number = f32;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; 2 * GROUP], mut each: impl FnMut(usize, [f32x8<S>; 4])) -> Option<f32x8<S>> {
        each(0, [halves(simd, block), halves(simd, &block[16..]), halves(simd, &block[32..]), halves(simd, &block[48..])]);
        None
    }
}

impl Decoder<{ 2 * GROUP }> for Bf16 {
    type Number = f32;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; 2 * GROUP], mut each: impl FnMut(usize, [f32x8<S>; 4])) -> Option<f32x8<S>> {
        let (a, b) = bytes(simd, block).bitcast::<u16x16<S>>().widen();
        let (c, d) = bytes(simd, &block[32..]).bitcast::<u16x16<S>>().widen();
        each(0, [(a << 16).bitcast(), (b << 16).bitcast(), (c << 16).bitcast(), (d << 16).bitcast()]);
        None
    }
}

impl Decoder<34> for Q8 {
    type Number = i16;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; 34], mut each: impl FnMut(usize, Scaled<S>)) -> Option<f32x8<S>> {
        each(0, Scaled { integers: signed(bytes(simd, &block[2..])), scales: [half(simd, block); 2] });
        None
    }
}

impl<const BYTES: usize> Decoder<BYTES> for Int8 {
    type Number = i16;
    const GROUPS: usize = BYTES / GROUP;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; BYTES], mut each: impl FnMut(usize, Scaled<S>)) -> Option<f32x8<S>> {
        for (group, integers) in block[4..].chunks_exact(GROUP).enumerate() {
            each(group, Scaled { integers: signed(bytes(simd, integers)), scales: [float(simd, block); 2] });
        }
        None
    }
}

impl Decoder<40> for Int8Pair {
    type Number = i16;
    const RAGGED: bool = true;
    const SPLIT: bool = true;

    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; 40], mut each: impl FnMut(usize, Scaled<S>)) -> Option<f32x8<S>> {
        let integers = signed(u8x16::from_slice(simd, &block[4..20]).combine(u8x16::from_slice(simd, &block[24..])));
        each(0, Scaled { integers, scales: [float(simd, block), float(simd, &block[20..])] });
        None
    }
}

impl<const BYTES: usize> Decoder<BYTES> for Nibbles {
    type Number = i16;

    /// A scale, an offset if any, 32 fifth bits if any, and 16 bytes of nibbles. Without an offset, integers are centred.
    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; BYTES], mut each: impl FnMut(usize, Scaled<S>)) -> Option<f32x8<S>> {
        let (offset, fifth) = (BYTES.is_multiple_of(4), BYTES > 20);
        let zero = if offset { 0 } else { 8 << u8::from(fifth) };
        let mut integers = nibbles(simd, &block[BYTES - 16..]);
        for (at, integers) in integers.iter_mut().enumerate() {
            let mut shift = i16x16::splat(simd, -zero);
            if fifth {
                let bits = i16::from_le_bytes([block[BYTES - 20 + 2 * at], block[BYTES - 19 + 2 * at]]);
                shift = (i16x16::from_fn(simd, |lane| 1 << lane) & bits).simd_eq(0).select(shift, shift + 16);
            }
            *integers += shift;
        }
        each(0, Scaled { integers, scales: [half(simd, block); 2] });
        if !offset {
            return None;
        }
        Some(widen_halves(u16x8::simd_from(simd, [u16::from_le_bytes([block[2], block[3]]), 0, 0, 0, 0, 0, 0, 0])))
    }
}

impl<const BYTES: usize> Decoder<BYTES> for NibbleRuns {
    type Number = i16;
    const GROUPS: usize = 8;

    /// A scale, an offset, 6-bit factors of both for each group, 256 fifth bits if any, and 128 bytes of nibbles.
    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; BYTES], mut each: impl FnMut(usize, Scaled<S>)) -> Option<f32x8<S>> {
        let [a, b, c] = [word(&block[4..]), word(&block[8..]), word(&block[12..])];
        let (six, four, two) = (0x3f3f_3f3f, 0x0f0f_0f0f, 0x3030_3030);
        let factors = u32x4::simd_from(simd, [a & six, c & four | a >> 2 & two, b & six, c >> 4 & four | b >> 2 & two]);
        let [scales, offsets] = floats(factors.bitcast());
        // A high nibble stays where it is, so its integer is 16 times too large.
        let scales = &*(scales * half(simd, block) * f32x8::from_fn(simd, |group| [1.0, 1.0 / 16.0][group % 2]));
        let (scales, fifths) = (in_memory(scales), signed(bytes(simd, &block[16..])));
        // With masks that it knows, LLVM applies them first and widens twice.
        let masks = in_memory(&[[0x0f; 16], [0xf0; 16]]).map(|mask| i16x16::simd_from(simd, mask));
        for (pair, packed) in block[BYTES - 128..].chunks_exact(32).enumerate() {
            let packed = signed(bytes(simd, packed));
            for (group, mask) in (2 * pair..).zip(masks) {
                let mut integers = [packed[0] & mask, packed[1] & mask];
                if BYTES > 144 {
                    let place = 4 + 4 * (group % 2) as u32;
                    for (integers, fifths) in integers.iter_mut().zip(fifths) {
                        *integers |= (fifths >> group as u32) << place & 1 << place;
                    }
                }
                each(group, Scaled { integers, scales: [f32x8::splat(simd, scales[group]); 2] });
            }
        }
        Some(offsets * -half(simd, &block[2..]))
    }
}

impl Decoder<210> for Q6K {
    type Number = i16;
    const GROUPS: usize = 8;
    const SPLIT: bool = true;

    /// 128 bytes of nibbles, 64 of the top two bits, a factor for each half group, and a scale.
    #[inline(always)]
    fn decode<S: Simd>(simd: S, block: &[u8; 210], mut each: impl FnMut(usize, Scaled<S>)) -> Option<f32x8<S>> {
        let ([first, second], scale) = (floats(u8x16::from_slice(simd, &block[192..208]).bitcast()), half(simd, &block[208..]));
        let scales = &[*(first * scale), *(second * scale)];
        let mut unpacked = [[0; GROUP]; 8];
        for (part, unpacked) in unpacked.chunks_exact_mut(4).enumerate() {
            // Bytes are shifted in pairs, since x86 cannot shift one alone.
            let [a, b, top]: [u16x16<S>; 3] = [
                bytes(simd, &block[64 * part..]).bitcast(),
                bytes(simd, &block[64 * part + 32..]).bitcast(),
                bytes(simd, &block[128 + 32 * part..]).bitcast(),
            ];
            for (unpacked, (low, top)) in
                unpacked.iter_mut().zip([(a, top << 4), (b, top << 2), (a >> 4, top), (b >> 4, top >> 2)])
            {
                *unpacked = *((low & 0x0f0f | top & 0x3030).bitcast::<u8x32<S>>() - 32);
            }
        }
        let (scales, unpacked) = (in_memory(scales).as_flattened(), in_memory(&unpacked));
        for (group, unpacked) in unpacked.iter().enumerate() {
            let scales = [f32x8::splat(simd, scales[2 * group]), f32x8::splat(simd, scales[2 * group + 1])];
            each(group, Scaled { integers: signed(bytes(simd, unpacked)), scales });
        }
        None
    }
}

/// Widening a vector, or filling one with one value, costs less from memory than from a register.
#[inline(always)]
fn in_memory<T>(values: &T) -> &T {
    black_box(values)
}

#[inline(always)]
fn bytes<S: Simd>(simd: S, from: &[u8]) -> u8x32<S> {
    u8x32::from_slice(simd, &from[..32])
}

/// The low and the high nibbles of 16 bytes.
#[inline(always)]
fn nibbles<S: Simd>(simd: S, from: &[u8]) -> [i16x16<S>; 2] {
    let packed = u8x16::from_slice(simd, &from[..16]);
    let wide: i16x16<S> = packed.combine(packed).widen().0.bitcast();
    // This is `wide >> 4`. Written plainly, LLVM shifts first and widens twice.
    [wide & 15, ((wide - 128) >> 4) + 8]
}

#[inline(always)]
fn signed<S: Simd>(bytes: u8x32<S>) -> [i16x16<S>; 2] {
    bytes.bitcast::<i8x32<S>>().widen().into()
}

#[inline(always)]
fn floats<S: Simd>(integers: i8x16<S>) -> [f32x8<S>; 2] {
    let (low, high) = integers.combine(integers).widen().0.widen();
    [low.to_float(), high.to_float()]
}

#[inline(always)]
fn halves<S: Simd>(simd: S, from: &[u8]) -> f32x8<S> {
    widen_halves(u8x16::from_slice(simd, &from[..16]).bitcast())
}

/// One f16 in every lane.
#[inline(always)]
fn half<S: Simd>(simd: S, from: &[u8]) -> f32x8<S> {
    widen_halves(u16x8::splat(simd, u16::from_le_bytes([from[0], from[1]])))
}

/// One f32 in every lane.
#[inline(always)]
fn float<S: Simd>(simd: S, from: &[u8]) -> f32x8<S> {
    f32x8::splat(simd, f32::from_bits(word(from)))
}

#[inline(always)]
fn word(from: &[u8]) -> u32 {
    u32::from_le_bytes([from[0], from[1], from[2], from[3]])
}
