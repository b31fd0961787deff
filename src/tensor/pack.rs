//! The inverse of [`Block::unpack`], for the types that are written.

use super::{Block, DType};
use half::f16;

impl Block {
    /// Writes one stored block.
    pub(super) fn pack(&self, dtype: DType, bytes: &mut [u8]) {
        let zero = dtype.quant().map_or(0, |quant| quant.zero);
        let level = |e: usize| self.integers[e].cast_unsigned().wrapping_add(zero);
        let nibbles = |low: usize, high: usize| level(low) & 15 | level(high) << 4;
        let half = |value: f32| f16::from_f32(value).to_le_bytes();
        let mut rest = bytes;
        let mut next = |count: usize| rest.split_off_mut(..count).expect("the fields fill a block");
        if dtype != DType::Q6K {
            next(2).copy_from_slice(&half(self.scale));
        }
        match dtype {
            DType::Q8 => next(32).copy_from_slice(bytemuck::cast_slice(&self.integers[..32])),
            DType::Q4 | DType::Q5_0 | DType::Q5_1 => {
                if dtype == DType::Q5_1 {
                    next(2).copy_from_slice(&half(self.offset));
                }
                if dtype != DType::Q4 {
                    next(4).copy_from_slice(&(0..32).fold(0, |bits, e| bits | u32::from(level(e) >> 4) << e).to_le_bytes());
                }
                fill(next(16), |e| nibbles(e, e + 16));
            }
            DType::Q4K | DType::Q5K => {
                let factor = |run: usize, which: usize| self.factors[2 * run][which].cast_unsigned();
                next(2).copy_from_slice(&half(-self.offset));
                fill(next(8), |at| factor(at % 4, at / 4) | factor(at % 4 + 4, at / 4) >> 4 << 6);
                fill(next(4), |at| factor(at + 4, 0) & 15 | factor(at + 4, 1) << 4);
                if dtype == DType::Q5K {
                    fill(next(32), |e| (0..8).fold(0, |bits, run| bits | level(32 * run + e) >> 4 << run));
                }
                for first in [0, 64, 128, 192] {
                    fill(next(32), |e| nibbles(first + e, first + 32 + e));
                }
            }
            DType::Q6K => {
                for first in [0, 128] {
                    fill(next(64), |e| nibbles(first + e, first + 64 + e));
                }
                for first in [0, 128] {
                    fill(next(32), |e| (0..4).fold(0, |bits, run| bits | level(first + 32 * run + e) >> 4 << (2 * run)));
                }
                fill(next(16), |group| self.factors[group][0].cast_unsigned());
                next(2).copy_from_slice(&half(self.scale));
            }
            _ => panic!("weights cannot be converted to {dtype}"),
        }
    }
}

#[inline(always)]
fn fill(bytes: &mut [u8], byte: impl Fn(usize) -> u8) {
    bytes.iter_mut().enumerate().for_each(|(at, to)| *to = byte(at));
}
