//! Quantized safetensors, which keep their values and their scales in two tensors.

use super::{Bytes, DType, Tensor, derived::Recipe};
use anyhow::{Context, Result, ensure};
use half::{f16, slice::HalfFloatSliceExt};
use std::{array::from_fn, ops::Range};

/// The side of a block of FP8 weights that share a scale.
const FP8_BLOCK: usize = 128;
/// Weights in a block of [`DType::Fp8`].
pub const FP8_GROUP: usize = 32;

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
        Ok(Self::derived(rows, cols, DType::Fp8, Recipe::Fp8 { values, cols, scales: scales.to_f32(), block }))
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

/// Writes `rows` as [`DType::Fp8`]. A NaN is moved to its block's scale, so that no kernel need look for one.
pub(super) fn fill_fp8(
    values: &[u8],
    cols: usize,
    scales: &[f32],
    [down, across]: [usize; 2],
    rows: Range<usize>,
    out: &mut [u8],
) {
    let starts = rows.flat_map(|row| (0..cols).step_by(FP8_GROUP).map(move |col| (row, col)));
    for ((row, col), out) in starts.zip(out.as_chunks_mut::<{ 4 + FP8_GROUP }>().0) {
        let values = &values[row * cols..][col..cols.min(col + FP8_GROUP)];
        let has_nan = values.iter().fold(false, |has_nan, byte| has_nan | (byte & 127 == 127));
        let scale = if has_nan { f32::NAN } else { scales[row / down * cols.div_ceil(across) + col / across] };
        *out = [0; _];
        out[..4].copy_from_slice(&scale.to_le_bytes());
        out[4..][..values.len()].copy_from_slice(values);
    }
}

/// E4M3's fields, in an f16's, make a number that is 256 times too small.
pub(super) fn widen_fp8(block: &[u8; 4 + FP8_GROUP], weights: &mut [f32]) {
    let scale = f32::from_le_bytes(from_fn(|at| block[at]));
    let halves: [f16; FP8_GROUP] =
        from_fn(|e| f16::from_bits((i16::from(block[4 + e].cast_signed()) << 7).cast_unsigned() & 0xbfff));
    halves[..weights.len()].convert_to_f32_slice(weights);
    weights.iter_mut().for_each(|weight| *weight = *weight * 256.0 * scale);
}
