//! One decoder for each block format. It reads a block of each of [`LANES`] rows at once, a row in each lane, so that
//! scales are vectors too and no sum ever crosses lanes.

use crate::{
    cpu::simd::{LANES, columns, more_columns, widen_halves},
    tensor::{FP4_LEVELS, IQ4_LEVELS},
};
use fearless_simd::{f32x16, i32x16, prelude::*, u8x64, u16x32, u32x16};

/// Weights in the smallest group that any format gives a scale.
pub const PART: usize = 16;

/// [`PART`] weights of each row: `(byte − zero) · scale + offset`.
#[derive(Clone, Copy)]
pub struct Part<S: Simd> {
    /// Each lane of each vector holds four weights.
    pub bytes: [u16x32<S>; 4],
    pub scale: f32x16<S>,
    pub offset: f32x16<S>,
}

/// What the kernels must know of a block format.
#[derive(Clone, Copy, PartialEq)]
pub struct Layout {
    /// The parts that share a scale: 1 or 2.
    pub group: usize,
    /// The zero point: the byte that stands for 0. A format has either this or offsets.
    pub zero: i16,
    /// If a block stores its integers as plain signed bytes, where they start.
    pub signed: Option<usize>,
}

pub trait BlockDecoder<const BYTES: usize> {
    const PARTS: usize;
    const LAYOUT: Layout;

    /// Calls `each` with every part and its number, in order.
    fn decode<S: Simd>(blocks: Blocks<S, BYTES>, each: impl FnMut(usize, Part<S>));
}

/// The same block of each row, with any alignment.
#[derive(Clone, Copy)]
pub struct Blocks<'a, S, const BYTES: usize> {
    pub simd: S,
    pub rows: [&'a [u8; BYTES]; LANES],
}

impl<S: Simd, const BYTES: usize> Blocks<'_, S, BYTES> {
    /// The four 32-bit words from byte `at` on.
    #[inline(always)]
    pub fn words(&self, at: usize) -> [u32x16<S>; 4] {
        columns(
            self.simd,
            #[inline(always)]
            |row| &self.rows[row][at..],
        )
    }

    /// The 16 bytes from `at` on, in pairs, since x86 cannot shift one alone.
    #[inline(always)]
    fn bytes(&self, at: usize) -> [u16x32<S>; 4] {
        in_pairs(self.words(at))
    }

    /// As [`Self::bytes`], for 32 of them.
    #[inline(always)]
    fn more_bytes(&self, at: usize) -> [[u16x32<S>; 4]; 2] {
        let [first, second] = more_columns(
            self.simd,
            #[inline(always)]
            |row| &self.rows[row][at..],
        );
        [in_pairs(first), in_pairs(second)]
    }
}

#[inline(always)]
fn in_pairs<S: Simd>([a, b, c, d]: [u32x16<S>; 4]) -> [u16x32<S>; 4] {
    [a.bitcast(), b.bitcast(), c.bitcast(), d.bitcast()]
}

pub struct Q8;
pub struct Int8;
/// Q4_0, Q4_1, Q5_0 and Q5_1, which their sizes tell apart.
pub struct Nibbles;
/// Q4_K and Q5_K, which their sizes tell apart.
pub struct NibbleRuns;
pub struct Q6K;
/// TQ2_0, Q2_K and Q3_K, which their sizes tell apart.
pub struct PairsOfBits;
/// MXFP4 and IQ4_NL, which their sizes tell apart.
pub struct Listed;
pub struct Iq4Xs;

impl BlockDecoder<34> for Q8 {
    const PARTS: usize = 2;
    const LAYOUT: Layout = Layout { group: 2, zero: 128, signed: Some(2) };

    #[inline(always)]
    fn decode<S: Simd>(blocks: Blocks<S, 34>, mut each: impl FnMut(usize, Part<S>)) {
        let scale = low_half(blocks.words(0)[0]);
        // Wider loads are faster from the cache, but slower from memory.
        each(0, signed(blocks.bytes(2), scale));
        each(1, signed(blocks.bytes(18), scale));
    }
}

impl<const BYTES: usize> BlockDecoder<BYTES> for Int8 {
    const PARTS: usize = BYTES / PART;
    const LAYOUT: Layout = Layout { group: if BYTES < 2 * PART { 1 } else { 2 }, zero: 128, signed: Some(4) };

    #[inline(always)]
    fn decode<S: Simd>(blocks: Blocks<S, BYTES>, mut each: impl FnMut(usize, Part<S>)) {
        let scale = blocks.words(0)[0].bitcast();
        for part in 0..BYTES / PART {
            each(part, signed(blocks.bytes(4 + PART * part), scale));
        }
    }
}

impl<const BYTES: usize> BlockDecoder<BYTES> for Nibbles {
    const PARTS: usize = 2;
    const LAYOUT: Layout = Layout {
        group: 2,
        zero: match BYTES {
            18 => 8,
            22 => 16,
            _ => 0,
        },
        signed: None,
    };

    /// A scale, an offset if any, 32 fifth bits if any, and 16 bytes of nibbles.
    #[inline(always)]
    fn decode<S: Simd>(blocks: Blocks<S, BYTES>, mut each: impl FnMut(usize, Part<S>)) {
        let (nibbles, zeros) = (blocks.bytes(BYTES - 16), f32x16::splat(blocks.simd, 0.0));
        let [first, second, ..] = blocks.words(0);
        let (scale, offset, fifths) = match BYTES {
            18 => (low_half(first), zeros, first),
            22 => (low_half(first), zeros, first >> 16 | second << 16),
            _ => (low_half(first), low_half(first >> 16), second),
        };
        let mut part = {
            #[inline(always)]
            |part: u32| {
                let mut bytes = field(nibbles, 4 * part, 0x0f0f);
                if BYTES > 20 {
                    // Bits 0, 1, 2 and 3 of each nibble of `fifths` go to bit 4 of bytes 0, 1, 2 and 3.
                    let bits = fifths >> (16 * part) & 0xffff;
                    let bits: u16x32<S> = (bits | bits >> 2 << 16).bitcast();
                    for (bytes, bits) in bytes.as_chunks_mut::<2>().0.iter_mut().zip([bits & 0xff, bits >> 8]) {
                        let spread = bits | bits << 7;
                        *bytes = [bytes[0] | spread << 4 & 0x1010, bytes[1] | spread & 0x1010];
                    }
                }
                each(part as usize, Part { bytes, scale, offset });
            }
        };
        part(0);
        part(1);
    }
}

impl<const BYTES: usize> BlockDecoder<BYTES> for NibbleRuns {
    const PARTS: usize = 16;
    const LAYOUT: Layout = Layout { group: 2, zero: 0, signed: None };

    /// A scale, an offset, 6-bit factors of both for each group, 256 fifth bits if any, and 128 bytes of nibbles.
    #[inline(always)]
    fn decode<S: Simd>(blocks: Blocks<S, BYTES>, mut each: impl FnMut(usize, Part<S>)) {
        let [halves, a, b, c] = blocks.words(0);
        let (scale, offset) = (low_half(halves), -low_half(halves >> 16));
        let (six, four, two) = (0x3f3f_3f3f, 0x0f0f_0f0f, 0x3030_3030);
        let factors = [[a & six, b & six], [c & four | a >> 2 & two, c >> 4 & four | b >> 2 & two]];
        let fifths = blocks.more_bytes(16);
        for pair in 0..4 {
            let nibbles = blocks.more_bytes(BYTES - 128 + 32 * pair);
            let mut part = {
                #[inline(always)]
                |high: usize, half: usize| {
                    let (group, [scales, offsets]) = (2 * pair + high, factors[pair / 2]);
                    // With no fifth bit, a high nibble can stay where it is, and be 16 times too large.
                    let (mut bytes, scale) = match (BYTES, high) {
                        (144, 1) => (field(nibbles[half], 0, 0xf0f0), scale * (1.0 / 16.0)),
                        _ => (field(nibbles[half], 4 * high as u32, 0x0f0f), scale),
                    };
                    if BYTES > 144 {
                        for (bytes, fifths) in bytes.iter_mut().zip(fifths[half]) {
                            *bytes |= (fifths >> group as u32) << 4 & 0x1010;
                        }
                    }
                    let (scale, offset) = (scale * unsigned_byte(scales, group % 4), offset * unsigned_byte(offsets, group % 4));
                    each(2 * group + half, Part { bytes, scale, offset });
                }
            };
            part(0, 0);
            part(0, 1);
            part(1, 0);
            part(1, 1);
        }
    }
}

impl BlockDecoder<210> for Q6K {
    const PARTS: usize = 16;
    const LAYOUT: Layout = Layout { group: 1, zero: 32, signed: None };

    /// 128 bytes of nibbles, 64 of the top two bits, a signed factor for each part, and a scale.
    #[inline(always)]
    fn decode<S: Simd>(blocks: Blocks<S, 210>, mut each: impl FnMut(usize, Part<S>)) {
        let (factors, scale, offset) = (blocks.words(192), low_half(blocks.words(194)[3] >> 16), f32x16::splat(blocks.simd, 0.0));
        for half in 0..2 {
            let (low, top) = (64 * half, 128 + 32 * half);
            let nibbles = [blocks.more_bytes(low), blocks.more_bytes(low + 32)];
            let tops = blocks.more_bytes(top);
            for high in 0..2 {
                let factors: i32x16<S> = factors[2 * half + high].bitcast();
                let mut part = {
                    #[inline(always)]
                    |at: usize| {
                        let mut bytes = field(nibbles[at / 2][at % 2], 4 * high as u32, 0x0f0f);
                        for (bytes, tops) in bytes.iter_mut().zip(tops[at % 2]) {
                            *bytes |= (tops >> (4 * high + at / 2 * 2) as u32) << 4 & 0x3030;
                        }
                        let factor: f32x16<S> = (factors << (24 - 8 * at as u32) >> 24).to_float();
                        each(8 * half + 4 * high + at, Part { bytes, scale: scale * factor, offset });
                    }
                };
                part(0);
                part(1);
                part(2);
                part(3);
            }
        }
    }
}

impl<const BYTES: usize> BlockDecoder<BYTES> for PairsOfBits {
    const PARTS: usize = 16;
    const LAYOUT: Layout = match BYTES {
        66 => Layout { group: 2, zero: 1, signed: None },
        84 => Layout { group: 1, zero: 0, signed: None },
        _ => Layout { group: 1, zero: 4, signed: None },
    };

    /// TQ2_0 is 64 bytes of pairs and a scale. Q2_K has a byte of two factors for each part before those, and an offset after.
    /// Q3_K has 256 third bits before the pairs, and a 6-bit factor for each part after them.
    #[inline(always)]
    fn decode<S: Simd>(blocks: Blocks<S, BYTES>, mut each: impl FnMut(usize, Part<S>)) {
        let (last, zeros) = (blocks.words(BYTES - 16)[3], f32x16::splat(blocks.simd, 0.0));
        let (start, factors, scale, offset) = match BYTES {
            66 => (0, [last; 4], low_half(last >> 16), zeros),
            84 => (16, blocks.words(0), low_half(last), -low_half(last >> 16)),
            _ => {
                let ([_, a, b, c], four, two) = (blocks.words(92), 0x0f0f_0f0f, 0x3030_3030);
                let factors =
                    [a & four | c << 4 & two, b & four | c << 2 & two, a >> 4 & four | c & two, b >> 4 & four | c >> 2 & two];
                (32, factors, low_half(last >> 16), zeros)
            }
        };
        let thirds = blocks.more_bytes(0);
        for half in 0..2 {
            let pairs = blocks.more_bytes(start + 32 * half);
            for high in 0..2 {
                let factors = factors[2 * half + high];
                let mut part = {
                    #[inline(always)]
                    |at: usize| {
                        let run = 2 * high + at / 2;
                        let mut bytes = field(pairs[at % 2], 2 * run as u32, 0x0303);
                        let (scale, offset) = match BYTES {
                            66 => (scale, offset),
                            84 => (
                                scale * unsigned_byte(factors & 0x0f0f_0f0f, at),
                                offset * unsigned_byte(factors >> 4 & 0x0f0f_0f0f, at),
                            ),
                            _ => {
                                for (bytes, thirds) in bytes.iter_mut().zip(thirds[at % 2]) {
                                    *bytes |= (thirds >> (4 * half + run) as u32) << 2 & 0x0404;
                                }
                                (scale * (unsigned_byte(factors, at) - 32.0), offset)
                            }
                        };
                        each(8 * half + 4 * high + at, Part { bytes, scale, offset });
                    }
                };
                part(0);
                part(1);
                part(2);
                part(3);
            }
        }
    }
}

impl<const BYTES: usize> BlockDecoder<BYTES> for Listed {
    const PARTS: usize = 2;
    const LAYOUT: Layout = Layout { group: 2, zero: 128, signed: None };

    /// An exponent or an f16 scale, and 16 bytes of nibbles.
    #[inline(always)]
    fn decode<S: Simd>(blocks: Blocks<S, BYTES>, mut each: impl FnMut(usize, Part<S>)) {
        let (first, nibbles) = (blocks.words(0)[0], blocks.bytes(BYTES - 16));
        let (table, scale) = match BYTES {
            17 => (const { levels(FP4_LEVELS) }, f32x16::from_bits((first & 0xff) << 23) * 0.5),
            _ => (const { levels(IQ4_LEVELS) }, low_half(first)),
        };
        each(0, look_up(table, field(nibbles, 0, 0x0f0f), scale));
        each(1, look_up(table, field(nibbles, 4, 0x0f0f), scale));
    }
}

impl BlockDecoder<136> for Iq4Xs {
    const PARTS: usize = 16;
    const LAYOUT: Layout = Layout { group: 2, zero: 128, signed: None };

    /// A scale, the top two bits of eight factors, their low four bits, and 128 bytes of nibbles.
    #[inline(always)]
    fn decode<S: Simd>(blocks: Blocks<S, 136>, mut each: impl FnMut(usize, Part<S>)) {
        let [first, second, ..] = blocks.words(0);
        let (scale, table) = (low_half(first), const { levels(IQ4_LEVELS) });
        for run in 0..8 {
            let factor = second >> (4 * run as u32) & 0x0f | first >> (12 + 2 * run as u32) & 0x30;
            let (nibbles, scale) = (blocks.bytes(8 + 16 * run), scale * (unsigned_byte(factor, 0) - 32.0));
            each(2 * run, look_up(table, field(nibbles, 0, 0x0f0f), scale));
            each(2 * run + 1, look_up(table, field(nibbles, 4, 0x0f0f), scale));
        }
    }
}

/// A table's integers plus 128, once for each 16 bytes of a vector.
const fn levels(table: [i8; 16]) -> [u8; 64] {
    let (mut levels, mut at) = ([0; 64], 0);
    while at < levels.len() {
        levels[at] = table[at % 16].cast_unsigned() ^ 0x80;
        at += 1;
    }
    levels
}

/// The part whose weights are `scale` times these entries of `table`.
#[inline(always)]
fn look_up<S: Simd>(table: [u8; 64], mut bytes: [u16x32<S>; 4], scale: f32x16<S>) -> Part<S> {
    let table = u8x64::simd_from(scale.simd, table);
    for bytes in &mut bytes {
        *bytes = table.swizzle_dyn_within_blocks(bytes.bitcast::<u8x64<S>>()).bitcast();
    }
    Part { bytes, scale, offset: f32x16::splat(scale.simd, 0.0) }
}

/// The part whose weights are `scale` times these signed bytes.
#[inline(always)]
pub fn signed<S: Simd>([a, b, c, d]: [u16x32<S>; 4], scale: f32x16<S>) -> Part<S> {
    Part { bytes: [a ^ 0x8080, b ^ 0x8080, c ^ 0x8080, d ^ 0x8080], scale, offset: f32x16::splat(scale.simd, 0.0) }
}

#[inline(always)]
fn field<S: Simd>([a, b, c, d]: [u16x32<S>; 4], shift: u32, mask: u16) -> [u16x32<S>; 4] {
    [a >> shift & mask, b >> shift & mask, c >> shift & mask, d >> shift & mask]
}

#[inline(always)]
pub fn unsigned_byte<S: Simd>(words: u32x16<S>, byte: usize) -> f32x16<S> {
    (words >> (8 * byte as u32) & 0xff).bitcast::<i32x16<S>>().to_float()
}

/// The f16 in the low bits of each word.
#[inline(always)]
pub fn low_half<S: Simd>(words: u32x16<S>) -> f32x16<S> {
    let (low, high) = words.split();
    let (low, high) = low.narrow(high).split();
    widen_halves(low).combine(widen_halves(high))
}
