//! Names for the buffers that kernels bind, known before any exists.

use super::matrix::Matrix;
use crate::graph::{Graph, Pool, Value, Weight};
use std::ops::Range;

/// Every device accepts offsets that are multiples of this. It is also the smallest size that is bound, and every
/// shader's largest element fits in it.
pub const ALIGNMENT: u64 = 256;

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Buffer {
    /// The step's table.
    Table,
    /// What a step sends back to the host.
    Outcome,
    /// Stands in for an input that a kernel's constants turn off.
    Unused,
    /// It lives within a step, so it can share memory with others.
    Temporary {
        owner: Value,
        role: String,
        bytes: u64,
    },
    /// It starts as zeros, and lasts from step to step.
    Lasting {
        role: &'static str,
        index: usize,
        bytes: u64,
    },
    Weights(Weights),
    /// It has `bytes` for each slot of the pool of its `contents`, and grows with that pool.
    KvSlots {
        contents: Contents,
        bytes: u64,
    },
    /// Some bytes of another buffer.
    View {
        of: Box<Buffer>,
        bytes: Range<u64>,
    },
}

/// Buffers that are filled once and that nothing writes, so that wgpu puts no barriers on them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Weights {
    Matrix {
        matrix: Matrix,
        channels: Range<usize>,
    },
    Bias(Matrix),
    /// Vectors one after another, each aligned.
    Vectors(Vec<Weight>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Contents {
    /// The keys and values of this attention op.
    Cache(Value),
    /// The same, for one with a sliding window.
    WindowCache(Value),
    /// The state of this recurrent op.
    State(Value),
    History,
    /// RoPE's cosines and sines for these frequencies, given as bits. A sequence has no more positions than slots.
    RopeTable(Vec<u32>),
}

impl Contents {
    pub fn pool(&self) -> Pool {
        match self {
            Self::WindowCache(_) => Pool::WindowPages,
            Self::State(_) => Pool::States,
            _ => Pool::Pages,
        }
    }
}

impl Buffer {
    pub fn view(self, bytes: Range<u64>) -> Self {
        Self::View { of: Box::new(self), bytes }
    }

    /// The buffer that holds this one's bytes.
    pub fn whole(&self) -> &Self {
        if let Self::View { of, .. } = self { of } else { self }
    }
}

impl Weights {
    pub fn bytes(&self, graph: &Graph) -> u64 {
        match self {
            Self::Matrix { matrix, channels } => (channels.len() * matrix.pitches(graph, channels).iter().sum::<usize>()) as u64,
            Self::Bias(matrix) => 4 * matrix.channels(graph) as u64,
            Self::Vectors(vectors) => vectors.iter().map(|&vector| vector_bytes(graph, vector)).sum(),
        }
    }
}

pub fn vector_bytes(graph: &Graph, vector: Weight) -> u64 {
    (4 * graph[vector].cols() as u64).next_multiple_of(ALIGNMENT)
}
