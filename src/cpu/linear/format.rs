//! The few loops that are compiled for each weight type. The rest of a product does not depend on it.

use super::{
    decoder::{Bf16, Decoder, F16, F32, Int8, Int8Pair, NibbleRuns, Nibbles, Q6K, Q8},
    dots::{Results, dot_products},
    product::{GROUP, Product, Scaled, Scaling, StoredScaled},
};
use crate::{
    cpu::{
        simd::{LANES, dispatch, prefetch},
        weights::Matrix,
    },
    tensor::DType,
};
use fearless_simd::{Level, Simd, prelude::*};
use std::ops::Range;

/// Weights in the longest block of any type.
pub const LONGEST: usize = 8 * GROUP;

/// Vector v of row r goes to `r · strides[0] + v · strides[1]`.
type Strides = [usize; 2];
type Widen = fn(Level, Matrix, Range<usize>, &mut [[f32; LANES]], Strides);

#[derive(Clone, Copy)]
pub struct Format {
    /// Weights that are decoded together. Rows are padded to a multiple.
    pub block: usize,
    pub scaling: Scaling,
    /// Decodes some columns of every row to floats. They start at a whole block.
    pub widen: Widen,
    /// Decodes every row to integers, if the type has them.
    pub unpack: Option<fn(Level, Matrix, &mut [StoredScaled])>,
    /// Multiplies by a few staged rows, which are integers if the type has them.
    pub dots: fn(Level, Matrix, &[f32], Results),
}

impl Format {
    pub fn of(dtype: DType) -> Self {
        let offsets = dtype.quant().is_some_and(|quant| quant.offset);
        match dtype {
            DType::F32 => Self::floats::<F32, _>(),
            DType::F16 => Self::floats::<F16, _>(),
            DType::Bf16 => Self::floats::<Bf16, _>(),
            DType::Q8 => Self::packed::<Q8, _>(offsets),
            DType::Q4 => Self::packed::<Nibbles, 18>(offsets),
            DType::Q4_1 => Self::packed::<Nibbles, 20>(offsets),
            DType::Q5_0 => Self::packed::<Nibbles, 22>(offsets),
            DType::Q5_1 => Self::packed::<Nibbles, 24>(offsets),
            DType::Q4K => Self::packed::<NibbleRuns, 144>(offsets),
            DType::Q5K => Self::packed::<NibbleRuns, 176>(offsets),
            DType::Q6K => Self::packed::<Q6K, _>(offsets),
            DType::Int8 { block: 16 } => Self::packed::<Int8Pair, _>(offsets),
            DType::Int8 { block: 32 } => Self::packed::<Int8, 36>(offsets),
            DType::Int8 { block: 64 } => Self::packed::<Int8, 68>(offsets),
            DType::Int8 { block: 128 } => Self::packed::<Int8, 132>(offsets),
            DType::Int8 { block: 256 } => Self::packed::<Int8, 260>(offsets),
            DType::Int8 { block } => panic!("int8 has no blocks of {block}"),
        }
    }

    fn floats<D: Decoder<B>, const B: usize>() -> Self {
        Self {
            block: D::GROUPS * GROUP,
            scaling: Scaling { split: D::SPLIT, offsets: false },
            widen: |level, weights, cols, to, strides| dispatch!(level, simd => widen::<_, D, B>(simd, weights, cols, to, strides)),
            unpack: None,
            dots: |level, weights, x, results| dispatch!(level, simd => dot_products::<_, D, B>(simd, weights, x, results)),
        }
    }

    fn packed<D: Decoder<B, Number = i16>, const B: usize>(offsets: bool) -> Self {
        Self {
            scaling: Scaling { split: D::SPLIT, offsets },
            unpack: Some(|level, weights, to| dispatch!(level, simd => unpack::<_, D, B>(simd, weights, to))),
            ..Self::floats::<D, B>()
        }
    }
}

#[cold]
pub fn zero_padded<const B: usize>(rest: &[u8]) -> [u8; B] {
    let mut block = [0; B];
    block[..rest.len()].copy_from_slice(rest);
    block
}

/// Calls `each` with the row, the number and the bytes of every block in some columns.
#[inline(always)]
fn for_blocks<S: Simd, const B: usize>(
    simd: S,
    weights: Matrix,
    cols: Range<usize>,
    mut each: impl FnMut(usize, usize, &[u8; B]),
) {
    let (part, pitch) = (weights.dtype.row_bytes(cols.start)..weights.dtype.row_bytes(cols.end), weights.pitch());
    let ahead = 2048usize.div_ceil(part.len()) * pitch;
    for (row, bytes) in weights.bytes.chunks(pitch).enumerate() {
        let (blocks, rest) = bytes[part.clone()].as_chunks();
        let last = (!rest.is_empty()).then(|| zero_padded(rest));
        for (first, blocks) in [(0, blocks), (blocks.len(), last.as_slice())] {
            for (at, block) in (first..).zip(blocks) {
                prefetch(simd, block.as_ptr().wrapping_add(ahead), B);
                each(row, at, block);
            }
        }
    }
}

#[inline(always)]
fn widen<S: Simd, D: Decoder<B>, const B: usize>(
    simd: S,
    weights: Matrix,
    cols: Range<usize>,
    to: &mut [[f32; LANES]],
    [down, across]: Strides,
) {
    for_blocks(
        simd,
        weights,
        cols,
        #[inline(always)]
        |row, at, block| {
            let to = &mut to[row * down + 2 * at * D::GROUPS * across..];
            let offsets = D::decode(
                simd,
                block,
                #[inline(always)]
                |group, weights| {
                    let [a, b, c, d] = D::Number::floats(weights);
                    (to[2 * group * across], to[(2 * group + 1) * across]) = (*a.combine(b), *c.combine(d));
                },
            );
            if let Some(offsets) = offsets {
                for vector in 0..2 * D::GROUPS {
                    to[vector * across].iter_mut().for_each(|weight| *weight += offsets[vector / 2]);
                }
            }
        },
    );
}

#[inline(always)]
fn unpack<S: Simd, D: Decoder<B, Number = i16>, const B: usize>(simd: S, weights: Matrix, to: &mut [StoredScaled]) {
    let blocks = weights.pitch().div_ceil(B);
    for_blocks(
        simd,
        weights,
        0..weights.cols,
        #[inline(always)]
        |row, at, block| {
            let to = &mut to[(row * blocks + at) * D::GROUPS..][..D::GROUPS];
            let offsets = D::decode(
                simd,
                block,
                #[inline(always)]
                |group, Scaled { integers: [low, high], scales: [first, second] }| {
                    (to[group].pairs, to[group].scales) = (bytemuck::cast([*low, *high]), [first[0], second[0]]);
                },
            );
            if let Some(offsets) = offsets {
                to.iter_mut().zip(*offsets).for_each(|(to, offset)| to.offset = offset);
            }
        },
    );
}
