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
    if dtype == DType::Fp8 {
        return [chunks * CHUNK, 0, 0, chunks * CHUNK / dtype.block() * 4];
    }
    let Some(quant) = dtype.quant() else { return [dtype.row_bytes(chunks * CHUNK), 0, 0, 0] };
    let [low, high] = [low_bits(quant), quant.bits - low_bits(quant)].map(|bits| chunks * CHUNK * bits / 8);
    [low, high, if quant.factors { chunks } else { 0 }, chunks * CHUNK / quant.block * quant.scale_bytes]
}

/// The bits of each weight that are in the first region: 2, 4 or 8.
fn low_bits(quant: Quant) -> usize {
    1 << quant.bits.ilog2()
}

/// `regions` start out zero.
pub fn row(dtype: DType, stored: &[u8], mut regions: [&mut [u8]; REGIONS]) {
    if dtype == DType::Fp8 {
        for (index, (scale, values)) in stored.chunks(dtype.row_bytes(1)).map(|block| block.split_at(4)).enumerate() {
            regions[0][index * values.len()..][..values.len()].copy_from_slice(values);
            regions[3][index * 4..][..4].copy_from_slice(scale);
        }
        return;
    }
    let Some(quant) = dtype.quant() else { return regions[0][..stored.len()].copy_from_slice(stored) };
    let (sizes, mut block) = (pitches(dtype, quant.block / CHUNK), Block::default());
    let mut codes = [0; 256];
    for (code, integer) in quant.table.into_iter().flatten().enumerate() {
        codes[usize::from(integer.cast_unsigned())] = code as i8;
    }
    for (index, bytes) in stored.chunks(quant.bytes).enumerate() {
        block.unpack(dtype, bytes);
        let [low, high, factors, scales] = &mut regions;
        let part = |region: usize| index * sizes[region]..(index + 1) * sizes[region];
        let (weights, zero) = (&mut block.integers[..quant.block], if quant.table.is_some() { 0 } else { quant.zero });
        if quant.table.is_some() {
            weights.iter_mut().for_each(|integer| *integer = codes[usize::from(integer.cast_unsigned())]);
        }
        integers(quant, weights, zero, &mut low[part(0)], &mut high[part(1)]);
        for (group, factor) in factors[part(2)].iter_mut().enumerate() {
            let pair = block.factors[group].map(i8::cast_unsigned);
            *factor = if dtype == DType::Q2K { pair[0] | pair[1] << 4 } else { pair[if quant.offset { group % 2 } else { 0 }] };
        }
        let scale: [u8; 4] = match quant.scale_bytes {
            1 => [bytes[0]; 4],
            4 if !quant.offset => block.scale.to_le_bytes(),
            _ => bytemuck::cast([block.scale, block.offset].map(f16::from_f32)),
        };
        scales[part(3)].copy_from_slice(&scale[..sizes[3]]);
    }
}

fn integers(quant: Quant, integers: &[i8], zero: u8, low: &mut [u8], high: &mut [u8]) {
    if quant.bits == 8 {
        return low.copy_from_slice(bytemuck::cast_slice(integers));
    }
    let (bits, extra) = (low_bits(quant), quant.bits - low_bits(quant));
    let merge = |bytes: &mut [u8], quad: usize, width: usize, codes: u32| {
        let word = &mut bytes.as_chunks_mut().0[quad * width / 8];
        *word = (u32::from_le_bytes(*word) | (codes & (((1 << width) - 1) * 0x0101_0101)) << (quad * width % 8)).to_le_bytes();
    };
    for (quad, integers) in integers.as_chunks::<4>().0.iter().enumerate() {
        let codes = u32::from_le_bytes(integers.map(|integer| integer.cast_unsigned().wrapping_add(zero)));
        merge(low, quad, bits, codes);
        if extra > 0 {
            merge(high, quad, extra, codes >> bits);
        }
    }
}
