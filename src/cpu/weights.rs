//! A graph's weights: in place where they are stored in the type that is asked for, else converted once.

use super::buffer::Buffer;
use crate::{
    graph::{Graph, Weight},
    tensor::{DType, Tensor},
};
use anyhow::Result;
use std::ops::Range;

pub struct Weights {
    /// Each tensor with its part of `converted`, which is empty if it is read in place.
    tensors: Vec<(Tensor, Range<usize>)>,
    converted: Buffer,
    /// Each tensor of one row, widened. The others are empty.
    vectors: Vec<Vec<f32>>,
}

#[derive(Clone, Copy)]
pub struct Matrix<'a> {
    pub bytes: &'a [u8],
    pub dtype: DType,
    pub rows: usize,
    pub cols: usize,
}

impl Weights {
    pub fn new(graph: &Graph) -> Result<Self> {
        let (mut tensors, mut vectors, mut end) = (Vec::new(), Vec::new(), 0usize);
        for tensor in graph.weights().iter().map(|weight| &weight.tensor) {
            let tensor = &if tensor.dtype().quant().is_some() && tensor.dtype() != DType::Q8 {
                tensor.convert(DType::F32)
            } else {
                tensor.clone()
            };
            let start = end.next_multiple_of(64);
            end = start + if tensor.stored().is_some() { 0 } else { tensor.size() };
            tensors.push((tensor.clone(), start..end));
            vectors.push(if tensor.rows() == 1 { tensor.to_f32() } else { Vec::new() });
        }
        let mut converted = Buffer::new(end)?;
        converted.prefer_huge_pages();
        for (tensor, part) in tensors.iter().filter(|(_, part)| !part.is_empty()) {
            tensor.write(&mut converted.get_mut()[part.clone()]);
        }
        Ok(Self { tensors, converted, vectors })
    }

    pub fn matrix(&self, weight: Weight) -> Matrix<'_> {
        let (tensor, part) = &self.tensors[weight.0];
        let bytes = tensor.stored().map_or(&self.converted.get()[part.clone()], |bytes| bytes);
        Matrix { bytes, dtype: tensor.dtype(), rows: tensor.rows(), cols: tensor.cols() }
    }

    pub fn vector(&self, weight: Weight) -> &[f32] {
        &self.vectors[weight.0]
    }
}

impl Matrix<'_> {
    /// The bytes of one row.
    pub fn pitch(self) -> usize {
        self.dtype.row_bytes(self.cols)
    }

    pub fn slice(self, rows: Range<usize>) -> Self {
        Self { bytes: &self.bytes[rows.start * self.pitch()..rows.end * self.pitch()], rows: rows.len(), ..self }
    }
}
