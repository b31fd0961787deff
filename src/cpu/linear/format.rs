//! The few loops that are compiled for each weight type. The rest of a product does not depend on it.

use super::{
    Output,
    blocks::{BlockDecoder, Int8, Iq4Xs, Layout, Listed, NibbleRuns, Nibbles, PART, PairsOfBits, Q6K, Q8},
    float_panel::FloatPanel,
    floats::{self, Bf16, F16, F32, FloatDecoder, Fp8},
    grids::{Iq3S, RowByRow},
    integers::{self, Unpacked},
};
use crate::{
    cpu::{
        simd::{LANES, columns, dispatch},
        weights::Matrix,
    },
    tensor::DType,
};
use bytemuck::{Zeroable, cast_slice};
use fearless_simd::Level;
use std::ops::Range;

/// Weights in the longest block of any type.
pub const MAX_BLOCK: usize = 256;

type Widen = fn(Level, Matrix, Range<usize>, &mut [[f32; LANES]], [usize; 2]);
pub type Unpack = fn(Level, Matrix, Range<usize>, &mut [Unpacked]);

#[derive(Clone, Copy)]
pub struct Format {
    /// Weights that are decoded together. Rows are padded to a multiple.
    pub block: usize,
    pub decoder: Decoder,
    /// Multiplies a few rows straight from the stored weights. They are integers if the weights are.
    pub direct: fn(Level, Matrix, &mut Output),
}

#[derive(Clone, Copy)]
pub enum Decoder {
    Floats(Widen, fn(Level, Matrix, Range<usize>, &mut FloatPanel)),
    Blocks(Unpack, Layout),
}

impl Format {
    pub fn of(dtype: DType) -> Self {
        match dtype {
            DType::F32 => Self::floats::<F32, _>(),
            DType::F16 => Self::floats::<F16, _>(),
            DType::Bf16 => Self::floats::<Bf16, _>(),
            DType::Fp8 => Self::floats::<Fp8, _>(),
            DType::Q8 => Self::blocks::<Q8, _>(),
            DType::Q4 => Self::blocks::<Nibbles, 18>(),
            DType::Q4_1 => Self::blocks::<Nibbles, 20>(),
            DType::Q5_0 => Self::blocks::<Nibbles, 22>(),
            DType::Q5_1 => Self::blocks::<Nibbles, 24>(),
            DType::Q4K => Self::blocks::<NibbleRuns, 144>(),
            DType::Q5K => Self::blocks::<NibbleRuns, 176>(),
            DType::Q6K => Self::blocks::<Q6K, _>(),
            DType::Q2K => Self::blocks::<PairsOfBits, 84>(),
            DType::Q3K => Self::blocks::<PairsOfBits, 110>(),
            DType::Mxfp4 => Self::blocks::<Listed, 17>(),
            DType::Iq4Nl => Self::blocks::<Listed, 18>(),
            DType::Iq4Xs => Self::blocks::<Iq4Xs, _>(),
            DType::Tq2_0 => Self::blocks::<PairsOfBits, 66>(),
            DType::Iq1S => Self::blocks::<RowByRow, 50>(),
            DType::Tq1_0 => Self::blocks::<RowByRow, 54>(),
            DType::Iq1M => Self::blocks::<RowByRow, 56>(),
            DType::Iq2Xxs => Self::blocks::<RowByRow, 66>(),
            DType::Iq2Xs => Self::blocks::<RowByRow, 74>(),
            DType::Iq2S => Self::blocks::<RowByRow, 82>(),
            DType::Iq3Xxs => Self::blocks::<RowByRow, 98>(),
            DType::Iq3S => Self::blocks::<Iq3S, _>(),
            DType::Int8 { block: 16 } => Self::blocks::<Int8, 20>(),
            DType::Int8 { block: 32 } => Self::blocks::<Int8, 36>(),
            DType::Int8 { block: 64 } => Self::blocks::<Int8, 68>(),
            DType::Int8 { block: 128 } => Self::blocks::<Int8, 132>(),
            DType::Int8 { block: 256 } => Self::blocks::<Int8, 260>(),
            DType::Int8 { block } => panic!("int8 has no blocks of {block}"),
        }
    }

    fn floats<D: FloatDecoder<B>, const B: usize>() -> Self {
        Self {
            block: floats::GROUP,
            decoder: Decoder::Floats(
                |level, weights, cols, to, strides| dispatch!(level, simd => floats::widen::<_, D, B>(simd, weights, cols, to, strides)),
                |level, weights, cols, panel| dispatch!(level, simd => floats::transpose::<_, D, B>(simd, weights, cols, #[inline(always)] |col, weights| panel.set(col, weights))),
            ),
            direct: |level, weights, y| dispatch!(level, simd => floats::dot_products::<_, D, B>(simd, weights, y)),
        }
    }

    fn blocks<D: BlockDecoder<B>, const B: usize>() -> Self {
        Self {
            block: floats::GROUP.max(D::PARTS * PART),
            decoder: Decoder::Blocks(
                |level, weights, cols, to| dispatch!(level, simd => integers::unpack::<_, D, B>(simd, weights, cols, to)),
                D::LAYOUT,
            ),
            direct: |level, weights, y| {
                for top in y.rows().step_by(2) {
                    match y.rows().end - top {
                        1 => dispatch!(level, simd => integers::matvec::<_, D, B, 1>(simd, weights, top, y)),
                        _ => dispatch!(level, simd => integers::matvec::<_, D, B, 2>(simd, weights, top, y)),
                    }
                }
            },
        }
    }

    /// Decodes up to [`MAX_BLOCK`] columns of every row to floats. They start at a whole block. Vector v of row r goes to
    /// `r · down + v · across`.
    pub fn widen(self, level: Level, weights: Matrix, cols: Range<usize>, to: &mut [[f32; LANES]], [down, across]: [usize; 2]) {
        let (unpack, layout) = match self.decoder {
            Decoder::Floats(widen, _) => return widen(level, weights, cols, to, [down, across]),
            Decoder::Blocks(unpack, layout) => (unpack, layout),
        };
        let (mut parts, mut square) = ([Unpacked::zeroed(); MAX_BLOCK / PART], [[0.0; LANES]; PART]);
        for first in (0..weights.rows).step_by(LANES) {
            let panel = weights.slice(first..weights.rows.min(first + LANES));
            unpack(level, panel, cols.clone(), &mut parts);
            dispatch!(level, simd => for (vector, part) in parts[..cols.len().div_ceil(PART)].iter().enumerate() {
                part.widen(simd, layout, #[inline(always)] |col, weights| square[col] = *weights);
                for quad in (0..panel.rows).step_by(4) {
                    let rows = columns(simd, #[inline(always)] |col| cast_slice(&square[col][quad..]));
                    for (row, weights) in (first + quad..weights.rows).zip(rows) {
                        to[row * down + vector * across] = bytemuck::cast(*weights);
                    }
                }
            });
        }
    }
}
