//! A row of weights to and from the bytes of its type.

use super::{
    DType,
    quant::{Block, round_to_int4, round_to_int8},
    scaled::{FP8_GROUP, widen_fp8},
    search,
};
use half::{bf16, f16, slice::HalfFloatSliceExt};

impl DType {
    /// Bytes in a row of `cols` weights.
    pub fn row_bytes(self, cols: usize) -> usize {
        match self.quant() {
            Some(quant) => cols.div_ceil(quant.block) * quant.bytes,
            None if self == Self::F32 => 4 * cols,
            None if self == Self::Fp8 => cols.div_ceil(FP8_GROUP) * (4 + FP8_GROUP),
            None => 2 * cols,
        }
    }

    /// Widens one row. `bytes` may have any alignment.
    pub fn decode(self, bytes: &[u8], row: &mut [f32]) {
        match self {
            Self::F32 => bytemuck::cast_slice_mut(row).copy_from_slice(bytes),
            Self::F16 => {
                // Aligned pieces let `half` use the processor's conversion instructions.
                let mut piece = [f16::ZERO; 256];
                for (bytes, row) in bytes.chunks(2 * piece.len()).zip(row.chunks_mut(piece.len())) {
                    let piece = &mut piece[..row.len()];
                    bytemuck::cast_slice_mut(piece).copy_from_slice(bytes);
                    piece.convert_to_f32_slice(row);
                }
            }
            Self::Bf16 => {
                for (&pair, weight) in bytes.as_chunks().0.iter().zip(row) {
                    *weight = f32::from_bits(u32::from(u16::from_le_bytes(pair)) << 16);
                }
            }
            Self::Fp8 => {
                for (bytes, weights) in bytes.as_chunks().0.iter().zip(row.chunks_mut(FP8_GROUP)) {
                    widen_fp8(bytes, weights);
                }
            }
            _ => {
                let mut block = Block::default();
                for (bytes, weights) in bytes.chunks(self.row_bytes(1)).zip(row.chunks_mut(self.block())) {
                    block.unpack(self, bytes);
                    block.widen(weights);
                }
            }
        }
    }

    /// Weights in a block, or 1.
    pub fn block(self) -> usize {
        self.quant().map_or(if self == Self::Fp8 { FP8_GROUP } else { 1 }, |quant| quant.block)
    }

    /// Narrows one row. `bytes` may have any alignment.
    ///
    /// # Panics
    /// For a type in [`Self::READ_ONLY`].
    pub fn encode(self, row: &[f32], bytes: &mut [u8]) {
        match self {
            Self::F32 => bytes.copy_from_slice(bytemuck::cast_slice(row)),
            Self::F16 => {
                let mut piece = [f16::ZERO; 256];
                for (bytes, row) in bytes.chunks_mut(2 * piece.len()).zip(row.chunks(piece.len())) {
                    let piece = &mut piece[..row.len()];
                    piece.convert_from_f32_slice(row);
                    bytes.copy_from_slice(bytemuck::cast_slice(piece));
                }
            }
            Self::Bf16 => {
                for (pair, &weight) in bytes.as_chunks_mut().0.iter_mut().zip(row) {
                    *pair = bf16::from_f32(weight).to_le_bytes();
                }
            }
            _ if Self::SEARCHED.contains(&self) => search::encode(self, row, row.len(), None, bytes),
            _ => {
                for (bytes, weights) in bytes.chunks_mut(self.row_bytes(1)).zip(row.chunks(self.block())) {
                    self.encode_block(weights, bytes);
                }
            }
        }
    }

    fn encode_block(self, weights: &[f32], bytes: &mut [u8]) {
        let (scale, integers) = bytes.split_at_mut(if matches!(self, Self::Int8 { .. }) { 4 } else { 2 });
        match self {
            Self::Int8 { .. } => scale.copy_from_slice(&round_to_int8(weights, integers).to_le_bytes()),
            Self::Q8 => scale.copy_from_slice(&f16::from_f32(round_to_int8(weights, integers)).to_le_bytes()),
            Self::Q4 => scale.copy_from_slice(&f16::from_f32(round_to_int4(weights, integers)).to_le_bytes()),
            _ => panic!("weights cannot be converted to {self}"),
        }
    }
}
