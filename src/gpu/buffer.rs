//! Names for the buffers that kernels bind, known before any exists.

use super::matrix::Matrix;
use crate::graph::{Graph, Value, Weight};
use std::ops::Range;

/// The size of the smallest buffer: every shader's largest element fits in it.
pub const SMALLEST: u64 = 256;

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
        role: &'static str,
        bytes: u64,
    },
    Weights(Weights),
    /// It has `bytes` for each cell of the cache, and grows with the cache.
    Cells {
        contents: Contents,
        bytes: u64,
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
    /// Vectors one after another, each padded to whole quads.
    Vectors(Vec<Weight>),
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Contents {
    /// The keys and values of this attention op.
    Cache(Value),
    History,
    /// RoPE's cosines and sines for these frequencies, given as bits. A sequence has no more positions than cells.
    Turns(Vec<u32>),
}

/// The role of the temporary that holds a graph value itself.
pub const RESULT: &str = "result";

impl Weights {
    pub fn bytes(&self, graph: &Graph) -> u64 {
        (match self {
            Self::Matrix { matrix, channels } => channels.len() * matrix.pitches(graph).iter().sum::<usize>(),
            Self::Bias(matrix) => 4 * matrix.channels(graph),
            Self::Vectors(vectors) => vectors.iter().map(|&vector| 4 * graph[vector].cols().next_multiple_of(4)).sum(),
        }) as u64
    }
}
