//! Weights on the host: matrices that are read, transposed or converted only when their rows are asked for.

mod bytes;
mod derived;
mod dtype;
mod grids;
mod hessian;
mod identity;
mod mapped;
mod origin;
mod pack;
mod quant;
mod rows;
mod scaled;
mod search;
#[cfg(test)]
mod search_tests;
#[cfg(test)]
mod tests;

pub use bytes::Bytes;
pub use dtype::DType;
pub(crate) use hessian::{Feedback, Hessian};
pub(crate) use mapped::MappedFiles;
pub(crate) use quant::{Block, FP4_LEVELS, IQ4_LEVELS, Quant};

use anyhow::{Result, ensure};
use rayon::prelude::*;
use std::{fmt, ops::Range, sync::Arc};

/// Rows that one thread produces at a time: enough to use whole cache lines when it transposes.
const BAND: usize = 32;

/// A row-major matrix; a vector is one row. A linear layer's is `[out, in]`.
///
/// Every method but [`Self::bytes`], [`Self::write`] and [`Self::to_f32`] is free of cost, so a model of any size can be
/// described, measured and then streamed to a device in slices.
#[derive(Clone)]
pub struct Tensor {
    rows: usize,
    cols: usize,
    dtype: DType,
    source: Source,
}

#[derive(Clone)]
enum Source {
    Stored(Bytes),
    /// Row r is column `first + r` of a stored matrix that is `stride` elements wide.
    Transposed {
        bytes: Bytes,
        first: usize,
        stride: usize,
    },
    Converted(Arc<Tensor>, Option<Arc<Feedback>>),
    /// Weight i of the whole matrix is `integers[i] · scales[i / group]`, and row r is its row `first + r`.
    Grouped {
        integers: Bytes,
        scales: Bytes,
        group: usize,
        first: usize,
    },
    /// Row r is row `first + r` of what the recipe makes.
    Derived {
        recipe: Arc<derived::Recipe>,
        first: usize,
    },
}

impl Tensor {
    /// Fails unless `bytes` holds exactly `rows` rows of `cols` weights.
    pub fn new(rows: usize, cols: usize, dtype: DType, bytes: Bytes) -> Result<Self> {
        let fits = cols / 8 <= bytes.len() && rows.checked_mul(dtype.row_bytes(cols)) == Some(bytes.len());
        ensure!(fits && !bytes.is_empty(), "{} bytes do not make a {rows}×{cols} {dtype} tensor", bytes.len());
        Ok(Self { rows, cols, dtype, source: Source::Stored(bytes) })
    }

    /// As [`Self::new`], for floats that are stored as `[cols, rows]`.
    pub fn transposed(rows: usize, cols: usize, dtype: DType, bytes: Bytes) -> Result<Self> {
        ensure!(dtype.is_float(), "a {dtype} tensor cannot be stored transposed");
        Self::new(cols, rows, dtype, bytes.clone())?;
        Ok(Self { rows, cols, dtype, source: Source::Transposed { bytes, first: 0, stride: rows } })
    }

    /// int8 weights with an f32 scale for each `group` of them. Groups may span rows.
    pub fn int8(rows: usize, cols: usize, group: usize, integers: Bytes, scales: Bytes) -> Result<Self> {
        let count = integers.len();
        let fits = count > 0 && group > 0 && rows.checked_mul(cols) == Some(count) && count.div_ceil(group) * 4 == scales.len();
        ensure!(fits, "{count} weights and {} scales do not make a {rows}×{cols} tensor in groups of {group}", scales.len() / 4);
        let block =
            [256, 128, 64, 32, 16].into_iter().find(|&block| [cols, group].iter().all(|size| size.is_multiple_of(block.into())));
        let dtype = block.map_or(DType::F32, |block| DType::Int8 { block });
        Ok(Self { rows, cols, dtype, source: Source::Grouped { integers, scales, group, first: 0 } })
    }

    /// Copies `values`, which are rows of `cols`.
    pub fn from_f32(cols: usize, values: &[f32]) -> Result<Self> {
        Self::new(values.len() / cols.max(1), cols, DType::F32, bytemuck::cast_slice(values).to_vec().into())
    }

    /// A linear layer's outputs, a table's entries, or 1 for a vector.
    pub fn rows(&self) -> usize {
        self.rows
    }

    /// Weights in a row, without a block's padding.
    pub fn cols(&self) -> usize {
        self.cols
    }

    /// The type of [`Self::bytes`], which need not be the file's.
    pub fn dtype(&self) -> DType {
        self.dtype
    }

    /// The length of [`Self::bytes`].
    pub fn size(&self) -> usize {
        self.rows * self.dtype.row_bytes(self.cols)
    }

    /// The same weights as another type.
    pub fn convert(&self, dtype: DType) -> Self {
        self.convert_with(dtype, None)
    }

    /// As [`Self::convert`]. With `feedback`, blocks are rounded for the least error on the inputs that it came from.
    pub(crate) fn convert_with(&self, dtype: DType, feedback: Option<Arc<Feedback>>) -> Self {
        if dtype == self.dtype {
            return self.clone();
        }
        Self { dtype, source: Source::Converted(Arc::new(self.clone()), feedback.filter(|_| !dtype.is_float())), ..*self }
    }

    /// Some of the rows. Nothing is copied.
    ///
    /// # Panics
    /// If `rows` reaches past the last row.
    pub fn slice(&self, rows: Range<usize>) -> Self {
        assert!(rows.start <= rows.end && rows.end <= self.rows, "rows {rows:?} of {self:?}");
        let pitch = self.dtype.row_bytes(self.cols);
        let mut source = self.source.clone();
        match &mut source {
            Source::Stored(bytes) => *bytes = bytes.slice(rows.start * pitch..rows.end * pitch),
            Source::Converted(original, _) => *original = Arc::new(original.slice(rows.clone())),
            Source::Transposed { first, .. } | Source::Grouped { first, .. } | Source::Derived { first, .. } => {
                *first += rows.start
            }
        }
        Self { rows: rows.len(), source, ..*self }
    }

    /// All rows, if they are stored in this tensor's type and order.
    pub(crate) fn stored(&self) -> Option<&Bytes> {
        if let Source::Stored(bytes) = &self.source { Some(bytes) } else { None }
    }

    /// The group size, integers and scales that [`Self::int8`] was given, if this is still that whole tensor.
    pub(crate) fn int8_parts(&self) -> Option<(usize, &Bytes, &Bytes)> {
        match &self.source {
            Source::Grouped { integers, scales, group, .. } if integers.len() == self.rows * self.cols => {
                Some((*group, integers, scales))
            }
            _ => None,
        }
    }

    /// All rows in this tensor's type: in place if they are stored that way, else computed.
    pub fn bytes(&self) -> Bytes {
        self.stored().cloned().unwrap_or_else(|| {
            let mut bytes = vec![0; self.size()];
            self.write(&mut bytes);
            bytes.into()
        })
    }

    /// Computes all rows on all cores. `bytes` is [`Self::size`] long.
    pub fn write(&self, bytes: &mut [u8]) {
        let pitch = self.dtype.row_bytes(self.cols);
        bytes.par_chunks_mut(BAND * pitch).enumerate().for_each(|(band, out)| {
            self.slice(band * BAND..band * BAND + out.len() / pitch).fill(out);
        });
        self.release();
    }

    /// All rows, widened.
    pub fn to_f32(&self) -> Vec<f32> {
        let mut values = vec![0.0; self.rows * self.cols];
        for (bytes, row) in self.bytes().chunks(self.dtype.row_bytes(self.cols)).zip(values.chunks_mut(self.cols)) {
            self.dtype.decode(bytes, row);
        }
        values
    }

    /// Takes the file's pages behind this tensor out of resident memory.
    pub fn release(&self) {
        match &self.source {
            Source::Stored(bytes) | Source::Transposed { bytes, .. } => bytes.release(),
            Source::Converted(original, _) => original.release(),
            Source::Grouped { integers, .. } => integers.release(),
            Source::Derived { recipe, .. } => recipe.release(),
        }
    }

    fn fill(&self, out: &mut [u8]) {
        let pitch = self.dtype.row_bytes(self.cols);
        match &self.source {
            Source::Stored(bytes) => out.copy_from_slice(bytes),
            Source::Transposed { bytes, first, stride } => match self.dtype {
                DType::F32 => transpose::<4>(bytes, *first, *stride, self.cols, out),
                _ => transpose::<2>(bytes, *first, *stride, self.cols, out),
            },
            Source::Converted(original, feedback) if feedback.is_some() || DType::SEARCHED.contains(&self.dtype) => {
                for (rows, out) in original.widened().chunks(search::LANES * self.cols).zip(out.chunks_mut(search::LANES * pitch))
                {
                    search::encode(self.dtype, rows, self.cols, feedback.as_deref(), out);
                }
            }
            Source::Converted(original, _) => {
                let (mut bytes, mut row) = (vec![0; original.size()], vec![0.0; self.cols]);
                original.fill(&mut bytes);
                for (bytes, out) in bytes.chunks(original.dtype.row_bytes(self.cols)).zip(out.chunks_mut(pitch)) {
                    original.dtype.decode(bytes, &mut row);
                    self.dtype.encode(&row, out);
                }
            }
            Source::Grouped { integers, scales, group, first } => {
                let block = self.dtype.block();
                for (at, out) in (first * self.cols..).step_by(block).zip(out.chunks_mut(self.dtype.row_bytes(1))) {
                    let scale = scales.as_chunks().0[at / group];
                    if self.dtype == DType::F32 {
                        out.copy_from_slice(&(f32::from_le_bytes(scale) * f32::from(integers[at].cast_signed())).to_le_bytes());
                    } else {
                        out[..4].copy_from_slice(&scale);
                        out[4..].copy_from_slice(&integers[at..at + block]);
                    }
                }
            }
            Source::Derived { recipe, first } => recipe.fill(*first..first + self.rows, self.dtype, pitch, out),
        }
    }
}

fn transpose<const SIZE: usize>(stored: &[u8], first: usize, stride: usize, cols: usize, out: &mut [u8]) {
    let out = out.as_chunks_mut::<SIZE>().0;
    for (col, stored) in stored.as_chunks::<SIZE>().0.chunks(stride).enumerate() {
        for (row, &element) in out.chunks_exact_mut(cols).zip(&stored[first..]) {
            row[col] = element;
        }
    }
}

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}×{} {}", self.rows, self.cols, self.dtype)
    }
}
