//! Lays out a row of any weight type as `shaders/weights/` reads it, without loss.
//!
//! A block's parts move to separate regions, so that its integers can be loaded a whole chunk at a time.

use crate::tensor::{Block, DType, Quant};
use half::f16;

/// The fewest weights that share a scale. Rows and sums are measured in these.
pub const CHUNK: usize = 16;
/// Floats or low bits; high bits; factors; scales.
pub const REGIONS: usize = 4;

/// The bytes in each region for `chunks` chunks.
pub fn pitches(dtype: DType, chunks: usize) -> [usize; REGIONS] {
    let Some(quant) = dtype.quant() else { return [dtype.row_bytes(chunks * CHUNK), 0, 0, 0] };
    let low_bits = if quant.bits == 8 { 8 } else { 4 };
    let scale_bytes = if quant.wide_scale || quant.offset { 4 } else { 2 };
    let [low, high] = [low_bits, quant.bits - low_bits].map(|bits| chunks * CHUNK * bits / 8);
    [low, high, if quant.factors { chunks } else { 0 }, chunks * CHUNK / quant.block * scale_bytes]
}

/// `regions` start out zero.
pub fn row(dtype: DType, stored: &[u8], mut regions: [&mut [u8]; REGIONS]) {
    let Some(quant) = dtype.quant() else { return regions[0][..stored.len()].copy_from_slice(stored) };
    let (sizes, mut block) = (pitches(dtype, quant.block / CHUNK), Block::default());
    for (index, bytes) in stored.chunks(quant.bytes).enumerate() {
        block.unpack(dtype, bytes);
        let [low, high, factors, scales] = &mut regions;
        let part = |region: usize| index * sizes[region]..(index + 1) * sizes[region];
        integers(quant, &block.integers[..quant.block], &mut low[part(0)], &mut high[part(1)]);
        for (group, factor) in factors[part(2)].iter_mut().enumerate() {
            *factor = block.factors[group][if quant.offset { group % 2 } else { 0 }].cast_unsigned();
        }
        let halves = bytemuck::cast([block.scale, block.offset].map(f16::from_f32));
        scales[part(3)].copy_from_slice(&(if quant.wide_scale { block.scale.to_le_bytes() } else { halves })[..sizes[3]]);
    }
}

fn integers(quant: Quant, integers: &[i8], low: &mut [u8], high: &mut [u8]) {
    if quant.bits == 8 {
        return low.copy_from_slice(bytemuck::cast_slice(integers));
    }
    const NIBBLES: u32 = 0x0f0f_0f0f;
    let extra = quant.bits - 4;
    let merge = |bytes: &mut [u8], word: usize, bits: u32| {
        let word = &mut bytes.as_chunks_mut().0[word];
        *word = (u32::from_le_bytes(*word) | bits).to_le_bytes();
    };
    for (quad, integers) in integers.as_chunks::<4>().0.iter().enumerate() {
        let levels = u32::from_le_bytes(integers.map(|integer| integer.cast_unsigned().wrapping_add(quant.zero)));
        merge(low, quad / 2, (levels & NIBBLES) << (quad % 2 * 4));
        if extra > 0 {
            merge(high, quad * extra / 8, (levels >> 4 & NIBBLES) << (quad * extra % 8));
        }
    }
}
