//! Tensors whose rows are made from other tensors, or from nothing, when they are asked for.

use super::{Bytes, DType, Source, Tensor, scaled};
use std::{f32::consts::TAU, ops::Range, sync::Arc};

pub(super) enum Recipe {
    /// The rows of each part in turn. The parts keep their own types.
    Stack(Vec<Tensor>),
    /// Within each run of `order.len()` rows, row r is the original's row `order[r]`.
    Reorder {
        original: Tensor,
        order: Vec<usize>,
    },
    /// Block b of each row is the original's block `order[b]`. A float is a block of its own.
    ReorderBlocks {
        original: Tensor,
        order: Vec<usize>,
    },
    /// `original + scale · left · right`
    PlusProduct {
        original: Tensor,
        left: Tensor,
        right: Tensor,
        scale: f32,
    },
    /// Each row has `before` zeros, then the original's, then zeros.
    Padded {
        original: Tensor,
        before: usize,
    },
    Mxfp4 {
        blocks: Bytes,
        scales: Bytes,
    },
    /// Each `block` of rows and columns has one scale.
    Fp8 {
        values: Bytes,
        cols: usize,
        scales: Vec<f32>,
        block: [usize; 2],
    },
    Constant(f32),
    Uniform {
        seed: u64,
        range: Range<f32>,
    },
    Normal {
        seed: u64,
        deviation: f32,
    },
}

impl Tensor {
    /// f32 values that are all `value`.
    pub fn constant(rows: usize, cols: usize, value: f32) -> Self {
        Self::derived(rows, cols, DType::F32, Recipe::Constant(value))
    }

    /// f32 values spread evenly over `range`, the same for the same seed.
    pub fn random(rows: usize, cols: usize, range: Range<f32>, seed: u64) -> Self {
        Self::derived(rows, cols, DType::F32, Recipe::Uniform { seed, range })
    }

    /// f32 values from a normal distribution around 0, the same for the same seed.
    pub fn normal(rows: usize, cols: usize, deviation: f32, seed: u64) -> Self {
        Self::derived(rows, cols, DType::F32, Recipe::Normal { seed, deviation })
    }

    /// The rows of each part in turn, as f32 if their types differ.
    ///
    /// # Panics
    /// If there are no parts, or their rows differ in length.
    pub fn stack(parts: Vec<Self>) -> Self {
        let Self { cols, dtype, .. } = parts[0];
        assert!(parts.iter().all(|part| part.cols == cols), "cannot stack {parts:?}");
        let dtype = if parts.iter().all(|part| part.dtype == dtype) { dtype } else { DType::F32 };
        Self::derived(parts.iter().map(Self::rows).sum(), cols, dtype, Recipe::Stack(parts))
    }

    /// As [`Self::slice`], but rows that were one part of a [stack](Self::stack) come back as that part, in its own type.
    pub fn part(&self, rows: Range<usize>) -> Self {
        if let Source::Derived { recipe, first } = &self.source
            && let Recipe::Stack(parts) = &**recipe
            && let Some((_, part)) = places(parts).find(|(place, _)| *place == (first + rows.start..first + rows.end))
        {
            return part.clone();
        }
        self.slice(rows)
    }

    /// Within each run of `order.len()` rows, row r becomes what row `order[r]` was.
    pub fn reorder(&self, order: Vec<usize>) -> Self {
        Self::derived(self.rows, self.cols, self.dtype, Recipe::Reorder { original: self.clone(), order })
    }

    /// Column c becomes what column `order[c]` was. The result is f32 if that breaks up blocks.
    ///
    /// # Panics
    /// If `order` is not as long as a row.
    pub fn reorder_columns(&self, order: Arc<[usize]>) -> Self {
        assert_eq!(order.len(), self.cols, "the order of the columns of {self:?}");
        let block = self.dtype.block();
        let is_block = |run: &[usize]| run[0].is_multiple_of(block) && run.iter().copied().eq(run[0]..run[0] + block);
        if !order.chunks(block).all(is_block) {
            return self.convert(DType::F32).reorder_columns(order);
        }
        let order = order.iter().step_by(block).map(|col| col / block).collect();
        Self::derived(self.rows, self.cols, self.dtype, Recipe::ReorderBlocks { original: self.clone(), order })
    }

    /// `self + scale · left · right`, in f32.
    ///
    /// # Panics
    /// If the shapes do not agree.
    pub fn plus_product(&self, left: &Self, right: &Self, scale: f32) -> Self {
        assert_eq!([left.rows, left.cols, right.cols], [self.rows, right.rows, self.cols], "the factors of a product");
        let recipe = Recipe::PlusProduct { original: self.clone(), left: left.clone(), right: right.clone(), scale };
        Self::derived(self.rows, self.cols, DType::F32, recipe)
    }

    /// These columns from column `before` on, in f32 rows of `cols` that are otherwise zero.
    pub(crate) fn padded(&self, before: usize, cols: usize) -> Self {
        Self::derived(self.rows, cols, DType::F32, Recipe::Padded { original: self.clone(), before })
    }

    /// As [`Self::to_f32`], on this thread alone.
    pub(super) fn widened(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.cols];
        self.convert(DType::F32).fill(bytemuck::cast_slice_mut(&mut values));
        values
    }

    pub(super) fn derived(rows: usize, cols: usize, dtype: DType, recipe: Recipe) -> Self {
        Self { rows, cols, dtype, source: Source::Derived { recipe: Arc::new(recipe), first: 0 } }
    }
}

/// Each part of a stack, with the rows that it takes.
fn places(parts: &[Tensor]) -> impl Iterator<Item = (Range<usize>, &Tensor)> {
    parts.iter().scan(0, |end, part| {
        *end += part.rows;
        Some((*end - part.rows..*end, part))
    })
}

impl Recipe {
    /// Computes `rows` as `dtype`. Each is `pitch` bytes of `out`.
    pub fn fill(&self, rows: Range<usize>, dtype: DType, pitch: usize, out: &mut [u8]) {
        match self {
            Self::Stack(parts) => {
                for (place, part) in places(parts) {
                    let (start, end) = (place.start.max(rows.start), place.end.min(rows.end));
                    if start < end {
                        let out = &mut out[(start - rows.start) * pitch..(end - rows.start) * pitch];
                        part.slice(start - place.start..end - place.start).convert(dtype).fill(out);
                    }
                }
            }
            Self::Reorder { original, order } => {
                for (row, out) in rows.zip(out.chunks_mut(pitch)) {
                    let from = row - row % order.len() + order[row % order.len()];
                    original.slice(from..from + 1).fill(out);
                }
            }
            Self::ReorderBlocks { original, order } => {
                let (mut stored, size) = (vec![0; out.len()], dtype.row_bytes(1));
                original.slice(rows).fill(&mut stored);
                for (row, out) in stored.chunks(pitch).zip(out.chunks_mut(pitch)) {
                    out.chunks_mut(size).zip(order).for_each(|(out, from)| out.copy_from_slice(&row[from * size..][..size]));
                }
            }
            Self::PlusProduct { original, left, right, scale } => {
                let (mut sums, lefts, rights) =
                    (original.slice(rows.clone()).widened(), left.slice(rows).widened(), right.widened());
                for (sums, lefts) in sums.chunks_mut(right.cols).zip(lefts.chunks(left.cols)) {
                    for (left, rights) in lefts.iter().zip(rights.chunks(right.cols)) {
                        sums.iter_mut().zip(rights).for_each(|(sum, right)| *sum += scale * left * right);
                    }
                }
                out.copy_from_slice(bytemuck::cast_slice(&sums));
            }
            Self::Padded { original, before } => {
                out.fill(0);
                for (row, out) in original.slice(rows).widened().chunks(original.cols).zip(out.chunks_mut(pitch)) {
                    out[4 * before..][..size_of_val(row)].copy_from_slice(bytemuck::cast_slice(row));
                }
            }
            Self::Mxfp4 { blocks, scales } => scaled::fill_mxfp4(blocks, scales, rows.start * pitch / dtype.row_bytes(1), out),
            Self::Fp8 { values, cols, scales, block } => scaled::fill_fp8(values, *cols, scales, *block, rows, out),
            Self::Constant(value) => out.as_chunks_mut().0.fill(value.to_le_bytes()),
            Self::Uniform { seed, range } => {
                draw(*seed, rows, out.chunks_mut(pitch), |random| range.start + random.f32() * (range.end - range.start));
            }
            // Box and Muller's transform.
            Self::Normal { seed, deviation } => draw(*seed, rows, out.chunks_mut(pitch), |random| {
                deviation * (-2.0 * (1.0 - random.f32()).ln()).sqrt() * (TAU * random.f32()).cos()
            }),
        }
    }

    pub fn release(&self) {
        match self {
            Self::Stack(parts) => parts.iter().for_each(Tensor::release),
            Self::Reorder { original, .. }
            | Self::ReorderBlocks { original, .. }
            | Self::PlusProduct { original, .. }
            | Self::Padded { original, .. } => original.release(),
            Self::Mxfp4 { blocks: bytes, .. } | Self::Fp8 { values: bytes, .. } => bytes.release(),
            Self::Constant(_) | Self::Uniform { .. } | Self::Normal { .. } => {}
        }
    }
}

/// Each row has its own generator, so a slice has the values that the whole has.
fn draw<'a>(seed: u64, rows: Range<usize>, out: impl Iterator<Item = &'a mut [u8]>, next: impl Fn(&mut fastrand::Rng) -> f32) {
    for (row, out) in rows.zip(out) {
        let mut random = fastrand::Rng::with_seed(fastrand::Rng::with_seed(seed.rotate_left(32) ^ row as u64).u64(..));
        out.as_chunks_mut().0.fill_with(|| next(&mut random).to_le_bytes());
    }
}
