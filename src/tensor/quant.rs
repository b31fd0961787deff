//! Block formats. Each unpacks to the same form, which is all that a back end needs to know about it.

use super::{DType, grids};
use half::f16;
use std::array::from_fn;

/// Weights in the largest block.
const LARGEST: usize = 256;
/// Weights that always share their factors.
const GROUP: usize = 16;

pub const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];
/// The FP4 (E2M1) numbers, doubled.
pub const FP4_LEVELS: [i8; 16] = [0, 1, 2, 3, 4, 6, 8, 12, 0, -1, -2, -3, -4, -6, -8, -12];

/// What a block format is made of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Quant {
    /// Weights in a block.
    pub block: usize,
    /// Bytes in a stored block.
    pub bytes: usize,
    /// An integer plus `zero` is an unsigned number of this many bits. With a `table`, its index there is.
    pub bits: usize,
    pub zero: u8,
    /// The only integers that occur.
    pub table: Option<&'static [i8; 16]>,
    /// Blocks have an offset. Except in Q2_K, their factors then change only every second group.
    pub offset: bool,
    /// Groups have their own factors. Otherwise those are 1.
    pub factors: bool,
    /// What holds the scale exactly: 1 for an exponent, 2 for an f16, and 4 for an f32 or for an f16 and the offset's.
    pub scale_bytes: usize,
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
    /// `None` unless the weights are integers.
    pub(crate) const fn quant(self) -> Option<Quant> {
        const fn plain(block: usize, bytes: usize, bits: usize, zero: u8) -> Quant {
            let offset = zero == 0;
            Quant { block, bytes, bits, zero, table: None, offset, factors: block == LARGEST, scale_bytes: 2 << offset as usize }
        }
        const fn listed(block: usize, bytes: usize, table: &'static [i8; 16], scale_bytes: usize) -> Quant {
            Quant { table: Some(table), scale_bytes, ..plain(block, bytes, 4, 128) }
        }
        Some(match self {
            Self::F32 | Self::F16 | Self::Bf16 | Self::Fp8 => return None,
            Self::Int8 { block } => Quant { factors: false, scale_bytes: 4, ..plain(block as usize, 4 + block as usize, 8, 128) },
            Self::Q8 => plain(32, 34, 8, 128),
            Self::Q4 => plain(32, 18, 4, 8),
            Self::Q4_1 => plain(32, 20, 4, 0),
            Self::Q5_0 => plain(32, 22, 5, 16),
            Self::Q5_1 => plain(32, 24, 5, 0),
            Self::Q2K => plain(256, 84, 2, 0),
            Self::Q3K => plain(256, 110, 3, 4),
            Self::Q4K => plain(256, 144, 4, 0),
            Self::Q5K => plain(256, 176, 5, 0),
            Self::Q6K => plain(256, 210, 6, 32),
            Self::Tq1_0 => Quant { factors: false, ..plain(256, 54, 2, 1) },
            Self::Tq2_0 => Quant { factors: false, ..plain(256, 66, 2, 1) },
            Self::Mxfp4 => listed(32, 17, &FP4_LEVELS, 1),
            Self::Iq4Nl => listed(32, 18, &IQ4_LEVELS, 2),
            Self::Iq4Xs => listed(256, 136, &IQ4_LEVELS, 2),
            Self::Iq1S => listed(256, 50, &grids::IQ1_LEVELS, 4),
            Self::Iq1M => listed(256, 56, &grids::IQ1_LEVELS, 4),
            Self::Iq2Xxs => listed(256, 66, &grids::IQ2_LEVELS, 4),
            Self::Iq2Xs => listed(256, 74, &grids::IQ2_LEVELS, 4),
            Self::Iq2S => listed(256, 82, &grids::IQ2_LEVELS, 4),
            Self::Iq3Xxs => listed(256, 98, &grids::IQ3_XXS_LEVELS, 4),
            Self::Iq3S => listed(256, 110, &grids::IQ3_S_LEVELS, 2),
        })
    }
}

impl Block {
    /// Reads one stored block, without loss. Use a `Block` for one type only: fields that it lacks are left alone.
    #[inline]
    pub fn unpack(&mut self, dtype: DType, bytes: &[u8]) {
        let half = |at: usize| f16::from_le_bytes([bytes[at], bytes[at + 1]]).to_f32();
        match dtype {
            DType::F32 | DType::F16 | DType::Bf16 | DType::Fp8 => panic!("{dtype} has no integers"),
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
            DType::Q2K => {
                (self.scale, self.offset) = (half(80), -half(82));
                self.factors = from_fn(|group| [0, 1].map(|which| nibble(bytes[group], which).cast_signed()));
                self.pairs_of_bits(&bytes[16..80], &[0; 32], 0);
            }
            DType::Q3K => {
                self.scale = half(108);
                let factor = |g: usize| nibble(bytes[96 + g % 8], g / 8) | (bytes[104 + g % 4] >> (g / 4 * 2) & 3) << 4;
                self.factors = from_fn(|group| [factor(group).cast_signed() - 32, 0]);
                self.pairs_of_bits(&bytes[32..96], &bytes[..32], 4);
            }
            DType::Tq2_0 => {
                self.scale = half(64);
                self.pairs_of_bits(&bytes[..64], &[0; 32], 1);
            }
            DType::Tq1_0 => {
                self.scale = half(52);
                // A byte is a fraction in base 3. Each run of bytes gives its first digits, then its second, and so on.
                let mut rest = &mut self.integers[..];
                for (run, digits) in [(&bytes[..32], 5), (&bytes[32..48], 5), (&bytes[48..52], 4)] {
                    for power in [1, 3, 9, 27, 81].into_iter().take(digits) {
                        for (integer, byte) in rest.split_off_mut(..run.len()).into_iter().flatten().zip(run) {
                            *integer = ((u16::from(byte.wrapping_mul(power)) * 3) >> 8) as i8 - 1;
                        }
                    }
                }
            }
            DType::Mxfp4 => {
                // 2 to the power of the byte less 128, which is subnormal for 0 and 1.
                let exponent = u32::from(bytes[0]);
                self.scale = f32::from_bits(if exponent < 2 { 1 << (21 + exponent) } else { (exponent - 1) << 23 });
                self.look_up(&FP4_LEVELS, &bytes[1..]);
            }
            DType::Iq4Nl => {
                self.scale = half(0);
                self.look_up(&IQ4_LEVELS, &bytes[2..]);
            }
            DType::Iq4Xs => {
                self.scale = half(0);
                let factor = |run: usize| nibble(bytes[4 + run / 2], run % 2) | (bytes[2 + run / 4] >> (run % 4 * 2) & 3) << 4;
                self.factors = from_fn(|group| [factor(group / 2).cast_signed() - 32, 0]);
                self.look_up(&IQ4_LEVELS, &bytes[8..]);
            }
            DType::Iq1S | DType::Iq1M | DType::Iq2Xxs | DType::Iq2Xs | DType::Iq2S | DType::Iq3Xxs | DType::Iq3S => {
                self.unpack_grid(dtype, bytes);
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

    /// Each 16 bytes hold the indices of 32 weights.
    #[inline]
    fn look_up(&mut self, table: &[i8; 16], nibbles: &[u8]) {
        for (integers, low) in self.integers.as_chunks_mut::<32>().0.iter_mut().zip(nibbles.as_chunks::<16>().0) {
            *integers = from_fn(|e| table[usize::from(nibble(low[e % 16], e / 16))]);
        }
    }

    /// Each 32 bytes of `low` hold four runs of 32 weights.
    #[inline]
    fn pairs_of_bits(&mut self, low: &[u8], high: &[u8], zero: i8) {
        for (run, integers) in self.integers.as_chunks_mut::<32>().0.iter_mut().enumerate() {
            *integers =
                from_fn(|e| (low[run / 4 * 32 + e] >> (run % 4 * 2) & 3 | (high[e] >> run & 1) << 2).cast_signed() - zero);
        }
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
