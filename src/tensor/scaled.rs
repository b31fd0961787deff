//! Quantized safetensors, which keep their values and their scales in two tensors.

use super::{Bytes, DType, Tensor, derived::Recipe};
use anyhow::{Context, Result, ensure};
use half::f16;
use std::{array::from_fn, ops::Range};

/// The side of a block of FP8 weights that share a scale.
const FP8_BLOCK: usize = 128;

impl Tensor {
    /// MXFP4 as safetensors hold it: 16 bytes of `blocks` and one of `scales` for every 32 weights.
    pub fn mxfp4(rows: usize, cols: usize, blocks: Bytes, scales: Bytes) -> Result<Self> {
        let fits = cols.is_multiple_of(32) && rows.checked_mul(cols / 32) == Some(scales.len()) && !scales.is_empty();
        ensure!(
            fits && blocks.len() == 16 * scales.len(),
            "{} bytes of blocks and {} scales do not make a {rows}×{cols} mxfp4 tensor",
            blocks.len(),
            scales.len()
        );
        Ok(Self::derived(rows, cols, DType::Mxfp4, Recipe::Mxfp4 { blocks, scales }))
    }

    /// FP8 E4M3 `values` times `scales`, which has one for all, one for each row, or one for each block of 128×128.
    pub fn fp8(rows: usize, cols: usize, values: Bytes, scales: &Self) -> Result<Self> {
        let fits = rows.checked_mul(cols) == Some(values.len()) && !values.is_empty();
        ensure!(fits, "{} bytes do not make a {rows}×{cols} FP8 tensor", values.len());
        let found = [scales.rows, scales.cols];
        let blocks = [[rows, cols], [1, cols], [FP8_BLOCK; 2]];
        let covers = |&[down, across]: &[usize; 2]| found == [rows.div_ceil(down), cols.div_ceil(across)];
        let block = blocks.into_iter().find(covers).or((found == [1, rows]).then_some([1, cols])).with_context(|| {
            format!(
                "{scales:?} scales do not fit {rows}×{cols} FP8 weights, as one scale, one for each row, or blocks of 128×128"
            )
        })?;
        Ok(Self::derived(rows, cols, DType::F32, Recipe::Fp8 { values, scales: scales.to_f32(), block }))
    }
}

/// Writes GGUF's blocks from block `first` on. Those have weights e and e + 16 in a byte, where safetensors have neighbours.
pub(super) fn fill_mxfp4(blocks: &[u8], scales: &[u8], first: usize, out: &mut [u8]) {
    let stored = blocks.as_chunks::<16>().0[first..].iter().zip(&scales[first..]);
    for (out, (pairs, &scale)) in out.as_chunks_mut::<17>().0.iter_mut().zip(stored) {
        let (low, high) = pairs.split_at(8);
        let bytes: [[u8; 2]; 8] = from_fn(|at| [low[at] & 15 | high[at] << 4, low[at] >> 4 | high[at] & 0xf0]);
        out[0] = scale;
        out[1..].copy_from_slice(bytes.as_flattened());
    }
}

/// Writes `rows` as f32.
pub(super) fn fill_fp8(values: &[u8], scales: &[f32], [down, across]: [usize; 2], rows: Range<usize>, out: &mut [u8]) {
    let (out, table) = (out.as_chunks_mut::<4>().0, from_fn::<_, 256, _>(|byte| widen_fp8(byte as u16)));
    let cols = out.len() / rows.len().max(1);
    for (index, row) in rows.enumerate() {
        let blocks = values[row * cols..][..cols].chunks(across).zip(out[index * cols..][..cols].chunks_mut(across));
        for ((values, out), scale) in blocks.zip(&scales[row / down * cols.div_ceil(across)..]) {
            out.iter_mut().zip(values).for_each(|(out, &byte)| *out = (table[usize::from(byte)] * scale).to_le_bytes());
        }
    }
}

/// E4M3's fields, in an f16's, make a number that is 256 times too small. The largest code is NaN.
fn widen_fp8(byte: u16) -> f32 {
    if byte & 127 == 127 { f32::NAN } else { f16::from_bits((byte & 128) << 8 | (byte & 127) << 7).to_f32() * 256.0 }
}
