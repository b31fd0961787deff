//! The sizes of a model and of its layers.

use crate::{
    format::json::{MAX_LAYERS, MAX_SIZE},
    graph::Heads,
};
use anyhow::{Result, ensure};

/// The settings that every family has, as the fields of `Config` describe them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Sizes {
    pub vocab: usize,
    pub context: usize,
    pub width: usize,
    pub tied: bool,
}

/// The sizes of one transformer block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layer {
    /// Together the heads need not be as wide as the model.
    pub heads: Heads,
    /// Channels inside the feed-forward network.
    pub ffn: usize,
}

impl Layer {
    /// Fails unless a model can have this layer.
    pub fn checked(self) -> Result<Self> {
        let Heads { query, kv, size } = self.heads;
        ensure!(query.is_multiple_of(kv), "{query} query heads cannot share {kv} key/value heads evenly");
        ensure!(self.ffn.max(query * size) <= MAX_SIZE, "a layer is wider than the limit of {MAX_SIZE}");
        Ok(self)
    }

    /// The sizes that all of `layers` have, for a format that states them once.
    pub fn uniform(layers: &[Self]) -> Result<Self> {
        ensure!(layers.iter().all(|layer| *layer == layers[0]), "the format needs layers that all have the same sizes");
        Ok(layers[0])
    }

    /// The channels of q, k and v.
    pub fn qkv_widths(self) -> [usize; 3] {
        [self.heads.query, self.heads.kv, self.heads.kv].map(|count| count * self.heads.size)
    }

    /// `count` layers like this one.
    pub fn repeat(self, count: usize) -> Result<Vec<Self>> {
        ensure!(count <= MAX_LAYERS, "{count} layers are more than the limit of {MAX_LAYERS}");
        Ok(vec![self.checked()?; count])
    }
}

/// The size of each head where a file leaves it to be worked out.
pub fn head_size(width: usize, heads: usize) -> Result<usize> {
    ensure!(width.is_multiple_of(heads), "a width of {width} does not divide into {heads} heads");
    Ok(width / heads)
}
