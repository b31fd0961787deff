//! A graph's weights: in place where they are stored in the type that is asked for, else converted once.
//! Trained weights are always copied.

use super::buffer::Buffer;
use crate::{
    graph::{Graph, Weight},
    tensor::{Bytes, DType, Tensor},
};
use anyhow::Result;
use bytemuck::{cast_slice, cast_slice_mut};
use std::{ops::Range, sync::Arc};

pub struct Weights {
    /// Each tensor with its part of `converted`, which is empty if it is read in place.
    tensors: Vec<(Tensor, Range<usize>)>,
    converted: Arc<Buffer>,
    /// Each frozen tensor of one row, as f32.
    vectors: Vec<Option<Vec<f32>>>,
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
        for weight in (0..graph.weights().len()).map(Weight) {
            let (tensor, frozen) = (&graph[weight], !graph.trained().contains(&weight));
            let start = end.next_multiple_of(64);
            end = start + if frozen && tensor.stored().is_some() { 0 } else { tensor.size() };
            tensors.push((tensor.clone(), start..end));
            vectors.push((frozen && tensor.rows() == 1).then(|| tensor.to_f32()));
        }
        let mut converted = Buffer::new(end)?;
        converted.prefer_huge_pages();
        for (tensor, part) in tensors.iter().filter(|(_, part)| !part.is_empty()) {
            tensor.write(&mut converted.get_mut()[part.clone()]);
        }
        Ok(Self { tensors, converted: Arc::new(converted), vectors })
    }

    pub fn matrix(&self, weight: Weight) -> Matrix<'_> {
        let (tensor, part) = &self.tensors[weight.0];
        let bytes = tensor.stored().filter(|_| part.is_empty()).map_or(&self.converted.get()[part.clone()], |bytes| bytes);
        Matrix { bytes, dtype: tensor.dtype(), rows: tensor.rows(), cols: tensor.cols() }
    }

    pub fn vector(&self, weight: Weight) -> &[f32] {
        self.vectors[weight.0].as_deref().unwrap_or_else(|| self.trained(weight))
    }

    pub fn trained(&self, weight: Weight) -> &[f32] {
        cast_slice(&self.converted.get::<u8>()[self.tensors[weight.0].1.clone()])
    }

    /// Every weight as a tensor that reads it in place.
    pub fn shared(&self) -> Result<Vec<Tensor>> {
        let converted = Bytes::shared(self.converted.clone());
        let share = |(tensor, part): &(Tensor, Range<usize>)| match part.is_empty() {
            true => Ok(tensor.clone()),
            false => Tensor::new(tensor.rows(), tensor.cols(), tensor.dtype(), converted.slice(part.clone())),
        };
        self.tensors.iter().map(share).collect()
    }

    /// # Panics
    /// If a tensor from [`Self::shared`] is still alive.
    pub fn trained_mut(&mut self, weight: Weight) -> &mut [f32] {
        let converted = Arc::get_mut(&mut self.converted).expect("the weights are still shared");
        cast_slice_mut(&mut converted.get_mut::<u8>()[self.tensors[weight.0].1.clone()])
    }
}

impl<'a> Matrix<'a> {
    pub fn of_floats(values: &'a [f32], cols: usize) -> Self {
        Self { bytes: cast_slice(values), dtype: DType::F32, rows: values.len() / cols, cols }
    }

    /// The bytes of one row.
    pub fn pitch(self) -> usize {
        self.dtype.row_bytes(self.cols)
    }

    pub fn slice(self, rows: Range<usize>) -> Self {
        Self { bytes: &self.bytes[rows.start * self.pitch()..rows.end * self.pitch()], rows: rows.len(), ..self }
    }
}
