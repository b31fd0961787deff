//! The decoders of the block formats in which an index stands for several weights.

use super::blocks::{BlockDecoder, Blocks, Layout, PART, Part, low_half, signed, unsigned_byte};
use crate::{
    cpu::simd::{LANES, columns, is_wide},
    tensor::{Block, DType},
};
use bytemuck::cast_slice;
use fearless_simd::{f32x16, mask8x64, prelude::*, u8x64, u16x32, u32x16};
use std::{array::from_fn, sync::LazyLock};

pub struct Iq3S;
/// The types of [`ROW_BY_ROW`], which their sizes tell apart.
pub struct RowByRow;

/// The types whose blocks are unpacked one at a time, where vectors cannot look up their grids.
const ROW_BY_ROW: [DType; 8] =
    [DType::Iq1S, DType::Iq1M, DType::Iq2Xxs, DType::Iq2Xs, DType::Iq2S, DType::Iq3Xxs, DType::Iq3S, DType::Tq1_0];

/// IQ3_S's grid with a nibble for each coordinate. The first table has the even coordinates, and the second the odd ones.
static IQ3_S_NIBBLES: LazyLock<[[u8; 512]; 2]> = LazyLock::new(|| {
    let (mut tables, mut block, mut stored) = ([[0; 512]; 2], Block::default(), [0; 110]);
    for index in 0..512u16 {
        // With no signs, a block starts with the point at its first index.
        [stored[2], stored[66]] = index.to_le_bytes();
        block.unpack(DType::Iq3S, &stored);
        for (odd, table) in tables.iter_mut().enumerate() {
            table[usize::from(index)] = (block.integers[odd] | block.integers[odd + 2] << 4).cast_unsigned();
        }
    }
    tables
});

impl BlockDecoder<110> for Iq3S {
    const PARTS: usize = 16;
    const LAYOUT: Layout = Layout { group: 2, zero: 128, signed: None };

    /// A scale, the low bytes of 64 indices, their ninth bits, 256 signs, and a nibble for each group's factor.
    #[inline(always)]
    fn decode<S: Simd>(blocks: Blocks<S, 110>, mut each: impl FnMut(usize, Part<S>)) {
        // Only AVX-512 looks up 128 bytes in one instruction.
        if const { !is_wide::<S>() } {
            return RowByRow::decode(blocks, each);
        }
        let (simd, scale, [ninths @ .., _, _]) = (blocks.simd, low_half(blocks.words(0)[0]), blocks.words(66));
        let (tables, factors, offset) = (&*IQ3_S_NIBBLES, blocks.words(94)[3], f32x16::splat(simd, 0.0));
        for (half, ninths) in ninths.into_iter().enumerate() {
            let (indices, signs) = ([blocks.words(2 + 32 * half), blocks.words(18 + 32 * half)], blocks.words(74 + 16 * half));
            for at in 0..8 {
                let (part, index) = (8 * half + at, indices[at / 4][at % 4].bitcast());
                let (ninth, signs) = (four_bits(ninths >> (4 * at as u32), 0), signs[at / 2] >> (16 * (at as u32 % 2)));
                let (even, odd) = (look_up(&tables[0], index, ninth), look_up(&tables[1], index, ninth));
                let mut bytes = [u16x32::splat(simd, 0); 4];
                for (quad, bytes) in (0..).zip(&mut bytes) {
                    let sources = u8x64::from_fn(simd, |byte| (byte / 4 * 4 + byte % 2 * 64) as u8 + quad);
                    let twice: u16x32<S> = even.concat_swizzle_dyn(odd, sources).bitcast();
                    let magnitudes: u8x64<S> = (twice >> u16x32::from_fn(simd, |at| at as u16 % 2 * 4) & 0x0f0f).bitcast();
                    let zero = u8x64::splat(simd, 128);
                    *bytes = four_bits(signs, quad).select(zero - magnitudes, zero + magnitudes).bitcast();
                }
                let factor = unsigned_byte(factors >> (part as u32 / 2 * 4) << 1 & 0x1e | 1, 0);
                each(part, Part { bytes, scale: scale * factor, offset });
            }
        }
    }
}

/// For each byte of each word, whether that bit of the word's `nibble` is set.
#[inline(always)]
fn four_bits<S: Simd>(words: u32x16<S>, nibble: u8) -> mask8x64<S> {
    let sources = u8x64::from_fn(words.simd, |byte| byte as u8 & 12 | (nibble / 2));
    let bits = u8x64::from_fn(words.simd, |byte| 1 << (nibble % 2 * 4 + byte as u8 % 4));
    (words.bitcast::<u8x64<S>>().swizzle_dyn_within_blocks(sources) & bits).simd_eq(bits)
}

/// The entries of `table` at indices of nine bits.
#[inline(always)]
fn look_up<S: Simd>(table: &[u8; 512], low: u8x64<S>, ninth: mask8x64<S>) -> u8x64<S> {
    let (vectors, eighth) = (table.as_chunks::<64>().0, low.simd_ge(128));
    let quarter = {
        #[inline(always)]
        |at: usize| {
            let [first, second] = [&vectors[2 * at], &vectors[2 * at + 1]];
            u8x64::load_array_ref(low.simd, first).concat_swizzle_dyn(u8x64::load_array_ref(low.simd, second), low & 127)
        }
    };
    ninth.select(eighth.select(quarter(3), quarter(2)), eighth.select(quarter(1), quarter(0)))
}

impl<const BYTES: usize> BlockDecoder<BYTES> for RowByRow {
    const PARTS: usize = 16;
    const LAYOUT: Layout = Layout { group: 1, zero: 128, signed: None };

    #[inline(always)]
    fn decode<S: Simd>(blocks: Blocks<S, BYTES>, mut each: impl FnMut(usize, Part<S>)) {
        let (simd, rows) = (blocks.simd, unpack_rows(blocks.rows));
        let scale = f32x16::simd_from(simd, from_fn::<_, LANES, _>(|row| rows[row].scale));
        for half in 0..2 {
            let factors = columns(
                simd,
                #[inline(always)]
                |row| cast_slice(&rows[row].factors[8 * half..]),
            );
            for at in 0..8 {
                let [a, b, c, d] = columns(
                    simd,
                    #[inline(always)]
                    |row| cast_slice(&rows[row].integers[PART * (8 * half + at)..]),
                );
                let factor = unsigned_byte(factors[at / 2], at % 2 * 2);
                each(8 * half + at, signed([a.bitcast(), b.bitcast(), c.bitcast(), d.bitcast()], scale * factor));
            }
        }
    }
}

#[inline(never)]
fn unpack_rows<const BYTES: usize>(stored: [&[u8; BYTES]; LANES]) -> [Block; LANES] {
    let dtype = ROW_BY_ROW.into_iter().find(|dtype| dtype.row_bytes(1) == BYTES).expect("a type has this size");
    let mut rows: [Block; LANES] = Default::default();
    rows.iter_mut().zip(stored).for_each(|(row, bytes)| row.unpack(dtype, bytes));
    rows
}
