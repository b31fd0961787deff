//! Products of packed weights and 16-bit activations.
//!
//! The activations add less error than the weights already have. A group's products are summed exactly, as integers, so
//! the kernels are free to do that in any order and by any instruction.

use super::{
    Output,
    blocks::{BlockDecoder, Blocks, Layout, PART, Part},
    lookahead,
};
use crate::cpu::{
    element::{Element, round_to},
    simd::{LANES, add_byte_products, add_pair_products, is_wide, prefetch, sum_lanes},
    weights::Matrix,
};
use bytemuck::{Pod, Zeroable};
use fearless_simd::{f32x16, i8x16, i16x16, i16x32, i32x8, i32x16, prelude::*, u8x16, u16x32};
use std::{array::from_fn, hint::black_box, ops::Range};

/// The weights in each pair of a part, which are the even or the odd bytes of a word.
pub const PAIRS: [[usize; 2]; PART / 2] = [[0, 2], [1, 3], [4, 6], [5, 7], [8, 10], [9, 11], [12, 14], [13, 15]];

/// The largest activation. It is the most that two signed bytes can stand for.
const MAX_ACTIVATION: i16 = 127 * 256 + 127;
/// The parts of a panel that are prefetched side by side. Memory serves several streams faster than one, most of all in small pages.
const STREAMS: usize = 4;

/// The quantized activations that multiply one [`Part`] of the weights.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Activations {
    /// The numbers in [`PAIRS`]. For [`multiply_signed`] they are in order, and for products of bytes their low bytes come
    /// before their high ones, all signed.
    words: [i32; PART / 2],
    /// The sum of the group's activations so far, which the weights' offset multiplies.
    total: f32,
    /// The correction for the weights' zero point: `−zero · total`.
    correction: i32,
}

/// A [`Part`] in memory.
#[derive(Clone, Copy, Pod, Zeroable)]
#[repr(C)]
pub struct Unpacked {
    pub pairs: [[i16; 2 * LANES]; PART / 2],
    pub scale: [f32; LANES],
    pub offset: [f32; LANES],
}

/// The most rows for which [`matvec`] beats a panel.
#[inline(always)]
pub fn few<S: Simd>(_: S) -> usize {
    if is_wide::<S>() { 4 } else { 2 }
}

/// Quantizes one row of `x` into `parts`, and returns its scale. `numbers` is scratch memory.
#[inline(always)]
pub fn stage<S: Simd>(
    simd: S,
    x: &[f32],
    layout: Layout,
    for_matvec: bool,
    numbers: &mut [i16],
    parts: &mut [Activations],
) -> f32 {
    let (scale, mut total) = (round_to(simd, x, MAX_ACTIVATION, numbers), 0);
    for (at, (part, numbers)) in parts.iter_mut().zip(numbers.as_chunks::<PART>().0).enumerate() {
        let before = if at & (layout.group - 1) == 0 { 0 } else { total };
        total = before + i16x16::load_array_ref(simd, numbers).pairwise_widening_add().reduce_sum();
        let words = if for_matvec && !is_wide::<S>() && layout.signed.is_some() {
            bytemuck::cast(*numbers)
        } else if for_matvec && is_wide::<S>() {
            bytemuck::cast::<[[i8; PART]; 2], _>([
                from_fn(|at| numbers[at] as i8),
                from_fn(|at| (numbers[at].wrapping_add(128) >> 8) as i8),
            ])
        } else {
            bytemuck::cast::<[i16; PART], _>(from_fn(|at| numbers[PAIRS[at / 2][at % 2]]))
        };
        *part = Activations { words, total: total as f32, correction: -i32::from(layout.zero) * total };
    }
    scale
}

/// Calls `each` with the number of every one of these `blocks`, and that block of up to [`LANES`] rows.
#[inline(always)]
#[expect(unsafe_code)]
fn for_blocks<S: Simd, const B: usize>(
    simd: S,
    weights: Matrix,
    blocks: Range<usize>,
    mut each: impl FnMut(usize, Blocks<S, B>),
) {
    let pitch = weights.pitch();
    let last = weights.rows.checked_sub(1).and_then(|row| row.checked_mul(pitch)).expect("a panel has rows");
    // The last row repeats to fill the lanes. Starts in blocks would cost a multiplication at every use.
    let starts: [_; LANES] = from_fn(|row| (row * pitch).min(last));
    assert!(blocks.end <= weights.bytes[last..].len() / B);
    for at in blocks.clone() {
        // If LLVM sees that this moves evenly, it keeps a pointer for each row, and spills them.
        let from = black_box(weights.bytes.as_ptr().wrapping_add(at * B));
        // SAFETY: no start is past `last`, whose blocks were checked. Checks for each row would slow short rows by a tenth.
        each(at - blocks.start, Blocks { simd, rows: from_fn(|row| unsafe { &*from.add(starts[row]).cast() }) });
    }
}

#[inline(always)]
fn pairs<S: Simd>(bytes: u16x32<S>) -> [i16x32<S>; 2] {
    [(bytes & 0xff).bitcast(), (bytes >> 8).bitcast()]
}

/// Adds a group's exact products to a running sum. Both kernels do it so, and therefore agree to the bit.
#[inline(always)]
fn add_group<S: Simd>(sum: f32x16<S>, exact: i32x16<S>, scale: f32x16<S>, offset: Option<(f32x16<S>, f32)>) -> f32x16<S> {
    let sum = exact.to_float::<f32x16<S>>().mul_add(scale, sum);
    match offset {
        Some((offset, total)) => offset.mul_add(total, sum),
        None => sum,
    }
}

/// Multiplies by `X` rows of `x` from `top` on, straight from the stored weights, as fast as memory supplies them.
#[inline(always)]
pub fn matvec<S: Simd, D: BlockDecoder<B>, const B: usize, const X: usize>(simd: S, weights: Matrix, top: usize, y: &mut Output) {
    let (blocks, Layout { group, zero, signed }) = (weights.pitch() / B, D::LAYOUT);
    let x: [&[Activations]; X] = from_fn(|row| &y.x.row(top + row)[..blocks * D::PARTS]);
    let (zeros, stream) = ([i32x16::splat(simd, 0); X], LANES / STREAMS * weights.pitch());
    let lookahead = lookahead(weights, LANES);
    for first in (0..weights.rows).step_by(LANES) {
        let panel = weights.slice(first..weights.rows.min(first + LANES));
        let (ahead, mut sums) = (y.ahead(weights.bytes, first * weights.pitch() + lookahead), [f32x16::splat(simd, 0.0); X]);
        for_blocks(
            simd,
            panel,
            0..blocks,
            #[inline(always)]
            |block, blocks| {
                let (x, mut exact): ([_; X], _) = (from_fn(|row| &x[row][block * D::PARTS..][..D::PARTS]), zeros);
                D::decode(
                    blocks,
                    #[inline(always)]
                    |at, Part { bytes, scale, offset }| {
                        let (share, turn) = (LANES / STREAMS * B, block * D::PARTS + at);
                        for start in (0..STREAMS).map(|index| index * stream + turn * share / D::PARTS) {
                            prefetch(simd, ahead.wrapping_add(start), share / D::PARTS);
                        }
                        for row in 0..X {
                            exact[row] += multiply_part(bytes, &x[row][at]);
                        }
                        if at % group == group - 1 {
                            for row in 0..X {
                                let whole = match signed.filter(|_| !is_wide::<S>()) {
                                    Some(start) => {
                                        multiply_signed(blocks, start + (at + 1 - group) * PART, &x[row][at + 1 - group..=at])
                                    }
                                    None => exact[row] + if zero == 0 { 0 } else { x[row][at].correction },
                                };
                                sums[row] = add_group(sums[row], whole, scale, (zero == 0).then_some((offset, x[row][at].total)));
                            }
                            exact = zeros;
                        }
                    },
                );
            },
        );
        for (row, sum) in (top..).zip(sums) {
            y.put(row, first, sum);
        }
    }
}

/// The exact products of one part. It starts from zero, so that no part waits for the one before it.
#[inline(always)]
fn multiply_part<S: Simd>(bytes: [u16x32<S>; 4], x: &Activations) -> i32x16<S> {
    let [mut low, mut high] = [i32x16::splat(bytes[0].simd, 0); 2];
    for (quad, bytes) in bytes.into_iter().enumerate() {
        if is_wide::<S>() {
            (low, high) = (add_byte_products(low, bytes, x.words[quad]), add_byte_products(high, bytes, x.words[4 + quad]));
        } else {
            let [even, odd] = pairs(bytes);
            low = add_pair_products(add_pair_products(low, even, x.words[2 * quad]), odd, x.words[2 * quad + 1]);
        }
    }
    low + (high << 8)
}

/// The exact products of some parts that are signed bytes from `start` on. Without products of bytes, it takes fewer
/// instructions to multiply these along each row than to put the rows in lanes first.
#[inline(always)]
fn multiply_signed<S: Simd, const B: usize>(blocks: Blocks<S, B>, start: usize, x: &[Activations]) -> i32x16<S> {
    sum_lanes(
        #[inline(always)]
        |row| {
            let mut sums = i32x8::splat(blocks.simd, 0);
            for (part, x) in x.iter().enumerate() {
                let bytes: i8x16<S> = u8x16::from_slice(blocks.simd, &blocks.rows[row][start + part * PART..][..PART]).bitcast();
                let x: i16x16<S> = i32x8::load_array_ref(blocks.simd, &x.words).bitcast();
                sums += bytes.combine(bytes).widen().0.pairwise_dot_product(x);
            }
            sums
        },
    )
}

/// Decodes some columns of up to [`LANES`] rows. They start at a whole block, and are padded to two parts.
#[inline(always)]
pub fn unpack<S: Simd, D: BlockDecoder<B>, const B: usize>(simd: S, weights: Matrix, cols: Range<usize>, to: &mut [Unpacked]) {
    if D::PARTS == 1 {
        to[(cols.len().div_ceil(PART) - 1) | 1] = Unpacked::zeroed();
    }
    for_blocks(
        simd,
        weights,
        cols.start / (D::PARTS * PART)..cols.end.div_ceil(D::PARTS * PART),
        #[inline(always)]
        |block, blocks| {
            let to = &mut to[block * D::PARTS..][..D::PARTS];
            D::decode(
                blocks,
                #[inline(always)]
                |at, Part { bytes, scale, offset }| {
                    for (to, bytes) in to[at].pairs.as_chunks_mut().0.iter_mut().zip(bytes) {
                        let [even, odd] = pairs(bytes);
                        *to = [*even, *odd];
                    }
                    (to[at].scale, to[at].offset) = (*scale, *offset);
                },
            );
        },
    );
}

/// Adds the products of `R` rows of `x` and `P` panels of unpacked weights, whose groups have `G` parts.
#[inline(always)]
pub fn multiply<S: Simd, const R: usize, const P: usize, const G: usize>(
    mut sums: [[f32x16<S>; P]; R],
    x: [&[Activations]; R],
    panels: [&[Unpacked]; P],
    has_offsets: bool,
    mut meanwhile: impl FnMut(),
) -> [[f32x16<S>; P]; R] {
    let (simd, groups) = (sums[0][0].simd, panels[0].len() / G);
    let x: [_; R] = from_fn(|r| &x[r].as_chunks::<G>().0[..groups]);
    let panels: [_; P] = from_fn(|p| &panels[p].as_chunks::<G>().0[..groups]);
    for at in 0..groups {
        meanwhile();
        let mut exact = [[i32x16::splat(simd, 0); P]; R];
        for r in 0..R {
            exact[r] = [i32x16::splat(simd, x[r][at][G - 1].correction); P];
        }
        for part in 0..G {
            for pair in 0..PART / 2 {
                for r in 0..R {
                    for p in 0..P {
                        let weights = i16x32::load_array_ref(simd, &panels[p][at][part].pairs[pair]);
                        exact[r][p] = add_pair_products(exact[r][p], weights, x[r][at][part].words[pair]);
                    }
                }
            }
        }
        for p in 0..P {
            let Unpacked { scale, offset, .. } = &panels[p][at][G - 1];
            for r in 0..R {
                let offset = has_offsets.then_some((f32::widen(simd, offset), x[r][at][G - 1].total));
                sums[r][p] = add_group(sums[r][p], exact[r][p], f32::widen(simd, scale), offset);
            }
        }
    }
    sums
}

impl Unpacked {
    /// Calls `each` with the number of every column, and its weights.
    #[inline(always)]
    pub fn widen<S: Simd>(&self, simd: S, layout: Layout, mut each: impl FnMut(usize, f32x16<S>)) {
        let (scale, offset) = (f32::widen(simd, &self.scale), f32::widen(simd, &self.offset));
        for (pair, [first, second]) in self.pairs.iter().zip(PAIRS) {
            let pair: i32x16<S> = (i16x32::load_array_ref(simd, pair) - layout.zero).bitcast();
            each(first, (pair << 16 >> 16).to_float::<f32x16<S>>().mul_add(scale, offset));
            each(second, (pair >> 16).to_float::<f32x16<S>>().mul_add(scale, offset));
        }
    }
}
