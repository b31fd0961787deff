//! Lets graphs that have the same tensors, such as one base under several adapters, use one copy of them on the device.

use super::{Device, buffer::Weights};
use crate::{graph::Graph, tensor::Tensor};
use anyhow::Result;
use std::{
    collections::HashMap,
    sync::{Arc, Mutex, PoisonError},
};

/// For each layout of a matrix, the buffers that have it, each with the tensors that it was made from.
pub type SharedWeights = Mutex<HashMap<Weights, Vec<(Vec<Tensor>, wgpu::Buffer)>>>;

impl Device {
    /// The same device, on which a matrix is uploaded only once. Each stays there as long as the result or a clone of it lives.
    pub(crate) fn sharing_weights(&self) -> Self {
        let mut device = self.clone();
        device.shared_weights = Some(Arc::default());
        device
    }

    /// The buffer that an earlier graph has for `weights`, or else the one that `upload` makes.
    pub(super) fn share(
        &self,
        graph: &Graph,
        weights: &Weights,
        upload: impl FnOnce() -> Result<wgpu::Buffer>,
    ) -> Result<wgpu::Buffer> {
        let (Some(shared), Weights::Matrix { matrix, .. }) = (&self.shared_weights, weights) else { return upload() };
        let tensors = Vec::from_iter(matrix.segments.iter().map(|segment| graph[segment.weight].clone()));
        let mut shared = shared.lock().unwrap_or_else(PoisonError::into_inner);
        let known = shared.entry(weights.clone()).or_default();
        if let Some((_, buffer)) = known.iter().find(|(others, _)| others.iter().zip(&tensors).all(|(a, b)| a.is_clone_of(b))) {
            return Ok(buffer.clone());
        }
        upload().inspect(|buffer| known.push((tensors, buffer.clone())))
    }
}
