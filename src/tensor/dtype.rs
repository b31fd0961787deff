//! Element types: how a row of weights is laid out in bytes.

use anyhow::bail;
use half::{bf16, f16, slice::HalfFloatSliceExt};
use std::{fmt, str::FromStr};

/// Weights in one [`DType::Q8`] block.
pub const Q8_BLOCK: usize = 32;
/// Bytes in one [`DType::Q8`] block: an f16 scale, then the int8 values.
pub const Q8_BLOCK_BYTES: usize = 2 + Q8_BLOCK;

/// How weights are stored. All are little-endian.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    F16,
    Bf16,
    /// int8 in groups of 32 with an f16 scale each (GGUF's Q8_0). A row is padded with zeros to whole groups.
    Q8,
}

impl DType {
    pub const ALL: [Self; 4] = [Self::F32, Self::F16, Self::Bf16, Self::Q8];

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
            Self::Q8 => "q8",
        }
    }

    /// Bytes in a row of `cols` weights.
    pub fn row_bytes(self, cols: usize) -> usize {
        match self {
            Self::F32 => 4 * cols,
            Self::F16 | Self::Bf16 => 2 * cols,
            Self::Q8 => cols.div_ceil(Q8_BLOCK) * Q8_BLOCK_BYTES,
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
            Self::Q8 => {
                for (block, group) in bytes.as_chunks::<Q8_BLOCK_BYTES>().0.iter().zip(row.chunks_mut(Q8_BLOCK)) {
                    let scale = f16::from_le_bytes([block[0], block[1]]).to_f32();
                    for (&quant, weight) in block[2..].iter().zip(group) {
                        *weight = scale * f32::from(quant.cast_signed());
                    }
                }
            }
        }
    }

    /// Narrows one row. `bytes` may have any alignment.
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
            Self::Q8 => {
                for (block, group) in bytes.as_chunks_mut().0.iter_mut().zip(row.chunks(Q8_BLOCK)) {
                    let mut padded = [0.0; Q8_BLOCK];
                    padded[..group.len()].copy_from_slice(group);
                    *block = quantize(&padded);
                }
            }
        }
    }
}

fn quantize(group: &[f32; Q8_BLOCK]) -> [u8; Q8_BLOCK_BYTES] {
    // Comparing bits lets a NaN win, so that it reaches the scale and is not rounded away.
    let peak = f32::from_bits(group.iter().fold(0, |peak, weight| peak.max(weight.abs().to_bits())));
    let scale = peak / 127.0;
    let inverse = if scale > 0.0 { 1.0 / scale } else { 0.0 };
    let mut block = [0; Q8_BLOCK_BYTES];
    block[..2].copy_from_slice(&f16::from_f32(scale).to_le_bytes());
    for (quant, weight) in block[2..].iter_mut().zip(group) {
        // Rounds halves away from zero, as `round` does, but needs no call into libm.
        let scaled = weight * inverse;
        *quant = (scaled + 0.5f32.next_down().copysign(scaled)) as i32 as u8;
    }
    block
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
