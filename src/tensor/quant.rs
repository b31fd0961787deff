//! Block formats. Each unpacks to the same form, which is all that a back end needs to know about it.

use super::DType;
use half::f16;
use std::array::from_fn;

/// Weights in the largest block.
const LARGEST: usize = 256;
/// Weights that always share their factors.
const GROUP: usize = 16;

/// What a block format is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quant {
    /// Weights in a block.
    pub block: usize,
    /// Bytes in a stored block.
    pub bytes: usize,
    /// An integer plus `zero` is an unsigned number of this many bits.
    pub bits: usize,
    pub zero: u8,
    /// Blocks have an offset. Their factors, if any, then change only every second group.
    pub offset: bool,
    /// Groups have their own factors. Otherwise those are 1.
    pub factors: bool,
    /// The scale is an f32. Otherwise it and the offset are exact in f16.
    pub wide_scale: bool,
}

/// Weight e is `scale · factors[e / GROUP][0] · integers[e] + offset · factors[e / GROUP][1]`.
#[derive(Clone, Debug)]
pub struct Block {
    pub scale: f32,
    pub offset: f32,
    pub factors: [[i8; 2]; LARGEST / GROUP],
    pub integers: [i8; LARGEST],
}

impl Default for Block {
    fn default() -> Self {
        Self { scale: 0.0, offset: 0.0, factors: [[1; 2]; _], integers: [0; _] }
    }
}

impl DType {
    /// `None` for floats.
    pub(crate) const fn quant(self) -> Option<Quant> {
        let (block, bytes, bits, zero) = match self {
            Self::F32 | Self::F16 | Self::Bf16 => return None,
            Self::Int8 { block } => (block as usize, 4 + block as usize, 8, 128),
            Self::Q8 => (32, 34, 8, 128),
            Self::Q4 => (32, 18, 4, 8),
            Self::Q4_1 => (32, 20, 4, 0),
            Self::Q5_0 => (32, 22, 5, 16),
            Self::Q5_1 => (32, 24, 5, 0),
            Self::Q4K => (256, 144, 4, 0),
            Self::Q5K => (256, 176, 5, 0),
            Self::Q6K => (256, 210, 6, 32),
        };
        let factors = matches!(self, Self::Q4K | Self::Q5K | Self::Q6K);
        Some(Quant { block, bytes, bits, zero, offset: zero == 0, factors, wide_scale: matches!(self, Self::Int8 { .. }) })
    }
}

impl Block {
    /// Reads one stored block, without loss. Use a `Block` for one type only: fields that it lacks are left alone.
    #[inline]
    pub fn unpack(&mut self, dtype: DType, bytes: &[u8]) {
        let half = |at: usize| f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32();
        match dtype {
            DType::F32 | DType::F16 | DType::Bf16 => panic!("{dtype} has no blocks"),
            DType::Int8 { .. } => {
                self.scale = f32::from_le_bytes(from_fn(|at| bytes[at]));
                self.integers[..bytes.len() - 4].copy_from_slice(bytemuck::cast_slice(&bytes[4..]));
            }
            DType::Q8 => {
                self.scale = half(0);
                self.integers[..32].copy_from_slice(bytemuck::cast_slice(&bytes[2..]));
            }
            DType::Q4 => self.small(half(0), 0.0, &[0; 4], &bytes[2..], 8),
            DType::Q4_1 => self.small(half(0), half(2), &[0; 4], &bytes[4..], 0),
            DType::Q5_0 => self.small(half(0), 0.0, &bytes[2..6], &bytes[6..], 16),
            DType::Q5_1 => self.small(half(0), half(2), &bytes[4..8], &bytes[8..], 0),
            DType::Q4K => self.large(half(0), -half(2), &bytes[4..16], &[0; 32], &bytes[16..]),
            DType::Q5K => self.large(half(0), -half(2), &bytes[4..16], &bytes[16..48], &bytes[48..]),
            DType::Q6K => {
                self.scale = half(208);
                self.factors = from_fn(|group| [bytes[192 + group].cast_signed(), 0]);
                for (run, integers) in self.integers.as_chunks_mut::<32>().0.iter_mut().enumerate() {
                    let (low, high) = (&bytes[run / 4 * 64 + run % 2 * 32..][..32], &bytes[128 + run / 4 * 32..][..32]);
                    *integers =
                        from_fn(|e| (nibble(low[e], run / 2 % 2) | (high[e] >> (run % 4 * 2) & 3) << 4).cast_signed() - 32);
                }
            }
        }
    }

    /// The scale and offset of one group.
    #[inline]
    pub fn scaling(&self, group: usize) -> [f32; 2] {
        [self.scale * f32::from(self.factors[group][0]), self.offset * f32::from(self.factors[group][1])]
    }

    /// The first `weights.len()` weights.
    pub fn widen(&self, weights: &mut [f32]) {
        for (group, (weights, integers)) in weights.chunks_mut(GROUP).zip(self.integers.chunks(GROUP)).enumerate() {
            let [scale, offset] = self.scaling(group);
            for (weight, &integer) in weights.iter_mut().zip(integers) {
                *weight = scale * f32::from(integer) + offset;
            }
        }
    }

    /// The formats of 32 weights.
    #[inline]
    fn small(&mut self, scale: f32, offset: f32, high: &[u8], low: &[u8], zero: i8) {
        (self.scale, self.offset) = (scale, offset);
        let integers: [i8; 32] =
            from_fn(|e| (nibble(low[e % 16], e / 16) | (high[e / 8] >> (e % 8) & 1) << 4).cast_signed() - zero);
        self.integers[..32].copy_from_slice(&integers);
    }

    /// Q4_K and Q5_K: eight runs of 32 weights, each with two 6-bit factors.
    #[inline]
    fn large(&mut self, scale: f32, offset: f32, packed: &[u8], high: &[u8], low: &[u8]) {
        (self.scale, self.offset) = (scale, offset);
        for (run, integers) in self.integers.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            let factor = |which: usize| match run {
                ..4 => packed[run + 4 * which] & 63,
                _ => nibble(packed[run + 4], which) | packed[run + 4 * which - 4] >> 6 << 4,
            };
            self.factors[2 * run..][..2].fill([0, 1].map(|which| factor(which).cast_signed()));
            *integers = from_fn(|e| (nibble(low[run / 2 * 32 + e], run % 2) | (high[e] >> run & 1) << 4).cast_signed());
        }
    }
}

fn nibble(byte: u8, which: usize) -> u8 {
    byte >> (4 * which) & 15
}

/// The value of largest magnitude. Comparing bits lets a NaN win, so that it reaches the scale and is not rounded away.
fn extreme(weights: &[f32]) -> f32 {
    let bits = weights.iter().fold(0, |bits, weight| bits.max(weight.abs().to_bits()));
    weights.iter().copied().find(|weight| weight.abs().to_bits() == bits).unwrap_or(0.0)
}

fn reciprocal(scale: f32) -> f32 {
    if scale == 0.0 { 0.0 } else { 1.0 / scale }
}

/// Fills `bytes` with int8 values, and returns their scale.
pub(super) fn round_to_int8(weights: &[f32], bytes: &mut [u8]) -> f32 {
    let scale = extreme(weights).abs() / 127.0;
    let inverse = reciprocal(scale);
    bytes[weights.len()..].fill(0);
    for (byte, weight) in bytes.iter_mut().zip(weights) {
        // Rounds halves away from zero, as `round` does, but needs no call into libm.
        let scaled = weight * inverse;
        *byte = (scaled + 0.5f32.next_down().copysign(scaled)) as i32 as u8;
    }
    scale
}

/// Fills 16 `bytes` with Q4_0's nibbles, and returns their scale.
pub(super) fn round_to_int4(weights: &[f32], bytes: &mut [u8]) -> f32 {
    let scale = extreme(weights) / -8.0;
    let inverse = reciprocal(scale);
    let level = |e: usize| ((weights.get(e).unwrap_or(&0.0) * inverse + 8.5) as u8).min(15);
    for (e, byte) in bytes.iter_mut().enumerate() {
        *byte = level(e) | level(e + 16) << 4;
    }
    scale
}
