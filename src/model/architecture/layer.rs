//! The sizes of a model and of its layers.

use crate::{
    format::json::{Json, MAX_LAYERS, MAX_SIZE},
    graph::Heads,
};
use anyhow::{Context, Result, ensure};
use serde::Serialize;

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
    /// Together the heads need not be as wide as the model. A layer with no attention has no key/value heads.
    pub heads: Heads,
    /// Channels inside the feed-forward network.
    pub ffn: usize,
}

impl Layer {
    /// Fails unless a model can have this layer.
    pub fn checked(self) -> Result<Self> {
        let Heads { query, kv, size } = self.heads;
        ensure!(kv == 0 || query.is_multiple_of(kv), "{query} query heads cannot share {kv} key/value heads evenly");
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

/// How a layer mixes positions, as `layer_types` in `config.json` spells it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(into = "&str")]
pub enum LayerType {
    FullAttention,
    SlidingAttention,
    /// A gated delta net.
    LinearAttention,
    /// A short convolution.
    Conv,
}

impl From<LayerType> for &str {
    fn from(kind: LayerType) -> Self {
        match kind {
            LayerType::FullAttention => "full_attention",
            LayerType::SlidingAttention => "sliding_attention",
            LayerType::LinearAttention => "linear_attention",
            LayerType::Conv => "conv",
        }
    }
}

impl LayerType {
    /// The type of each of `count` layers, if the config lists them. Only those that are `allowed` pass.
    pub fn read(json: &Json, count: usize, allowed: &[Self]) -> Result<Option<Vec<Self>>> {
        const KEY: &str = "layer_types";
        let find = |name: String| {
            let found = allowed.iter().find(|&&kind| <&str>::from(kind) == name);
            found.copied().with_context(|| format!("`{KEY}` has `{name}`, which is not supported"))
        };
        json.is_set(KEY).then(|| json.per_layer(KEY, count)?.into_iter().map(find).collect()).transpose()
    }
}

/// The size of each head where a file leaves it to be worked out.
pub fn head_size(width: usize, heads: usize) -> Result<usize> {
    ensure!(width.is_multiple_of(heads), "a width of {width} does not divide into {heads} heads");
    Ok(width / heads)
}
