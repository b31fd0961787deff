//! Element types: how a row of weights is laid out in bytes.

use super::quant::{Block, round_to_int4, round_to_int8};
use anyhow::{bail, ensure};
use half::{bf16, f16, slice::HalfFloatSliceExt};
use std::{fmt, str::FromStr};

/// How weights are stored. All are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DType {
    /// IEEE single precision.
    F32,
    /// IEEE half precision, up to 65,504.
    F16,
    /// The upper half of an f32: its range, with 8 bits of precision.
    Bf16,
    /// int8 in groups of 32 with an f16 scale each (GGUF's Q8_0). A row is padded with zeros to whole groups.
    Q8,
    /// GGUF's Q4_0, padded likewise.
    Q4,
    /// Q4_0 with an f16 offset for each group.
    Q4_1,
    /// Q4_0 with a fifth bit.
    Q5_0,
    /// Q4_1 with a fifth bit.
    Q5_1,
    /// GGUF's Q4_K: blocks of 256, with a 6-bit scale and offset for every 32.
    Q4K,
    /// Q4_K with a fifth bit.
    Q5K,
    /// GGUF's Q6_K: blocks of 256, with an 8-bit scale for every 16.
    Q6K,
    /// An f32 scale, then `block` int8 values: 16, 32, 64, 128 or 256.
    Int8 {
        /// Weights that share the scale.
        block: u16,
    },
}

impl DType {
    /// The types that weights can be converted to by name.
    pub const ALL: [Self; 5] = [Self::F32, Self::F16, Self::Bf16, Self::Q8, Self::Q4];
    /// The types that are only read.
    pub const READ_ONLY: [Self; 6] = [Self::Q4_1, Self::Q5_0, Self::Q5_1, Self::Q4K, Self::Q5K, Self::Q6K];

    /// As `--weights` and `inspect` spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Q8 => "q8",
            Self::Q4 => "q4",
            Self::Q4_1 => "q4_1",
            Self::Q5_0 => "q5_0",
            Self::Q5_1 => "q5_1",
            Self::Q4K => "q4_k",
            Self::Q5K => "q5_k",
            Self::Q6K => "q6_k",
            Self::Int8 { .. } => "int8",
        }
    }

    /// Whether each weight stands alone, with no block or scale.
    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::F16 | Self::Bf16)
    }

    /// Fails for a type that a caller asked for and that [`Self::encode`] cannot make.
    pub(crate) fn check_writable(self) -> anyhow::Result<()> {
        let is_int8 = matches!(self, Self::Int8 { block: 16 | 32 | 64 | 128 | 256 });
        ensure!(
            is_int8 || Self::ALL.contains(&self),
            "weights cannot be converted to {self}; choose from {}",
            Self::ALL.map(Self::name).join(", ")
        );
        Ok(())
    }

    /// Bytes in a row of `cols` weights.
    pub fn row_bytes(self, cols: usize) -> usize {
        match self.quant() {
            Some(quant) => cols.div_ceil(quant.block) * quant.bytes,
            None if self == Self::F32 => 4 * cols,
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
        self.quant().map_or(1, |quant| quant.block)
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

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for DType {
    type Err = anyhow::Error;

    fn from_str(name: &str) -> anyhow::Result<Self> {
        match Self::ALL.into_iter().find(|dtype| dtype.name().eq_ignore_ascii_case(name)) {
            Some(dtype) => Ok(dtype),
            None => bail!("unknown weight type `{name}`; choose from {}", Self::ALL.map(Self::name).join(", ")),
        }
    }
}
