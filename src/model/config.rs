//! A model's sizes and settings, the same for every format.

use super::Family;
use crate::{
    format::json::{MAX_LAYERS, MAX_SIZE},
    graph::{Heads, Pairing, Rope},
};
use anyhow::{Context, Result, ensure};
use std::f32::consts::TAU;

/// A model's sizes and settings, whatever file they came from.
#[derive(Clone, Debug, PartialEq)]
pub struct Config {
    /// Decides the names of the tensors, and the graph.
    pub family: Family,
    /// Rows of the embedding. A tokenizer may have fewer tokens.
    pub vocab: usize,
    /// The most positions that a sequence may have.
    pub context: usize,
    /// Channels between layers.
    pub width: usize,
    /// From 1 to 4,096. Only OpenELM's differ from each other.
    pub layers: Vec<Layer>,
    /// Added under the square root of every norm.
    pub norm_eps: f32,
    /// `None` where positions are learned.
    pub rotary: Option<Rotary>,
    /// Whether the head is the embedding.
    pub tied: bool,
}

/// The sizes of one transformer block.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layer {
    /// Together they need not be as wide as the model.
    pub heads: Heads,
    /// Channels inside the feed-forward network.
    pub ffn: usize,
}

/// The settings of rotary positions.
#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// Pair i of a head turns by `theta^(-2i / size)` radians a position, before scaling.
    pub theta: f32,
    /// Slows some of the pairs.
    pub scaling: Scaling,
    /// Follows the order in which the file stores the rows of q and k.
    pub pairing: Pairing,
}

/// How RoPE is stretched to a longer context than the model was first trained on.
#[derive(Clone, Debug, PartialEq)]
pub enum Scaling {
    /// Every pair keeps its frequency.
    None,
    /// Slows by `factor` the pairs that turn fewer than `low` times in `original_context` positions, keeps those that
    /// turn more than `high` times, and blends the rest.
    #[expect(missing_docs, reason = "the variant's own words name its fields")]
    Llama3 { factor: f32, low: f32, high: f32, original_context: usize },
    /// Divides each pair's frequency, as GGUF's `rope_freqs` does.
    Divisors(Vec<f32>),
}

impl Config {
    /// The rotary positions of heads of this size.
    pub fn rope(&self, head_size: usize) -> Result<Rope> {
        self.rotary.as_ref().context("the config has no RoPE settings")?.rope(head_size)
    }

    /// The sizes of every layer, for a file that states them once.
    pub(super) fn uniform_layer(&self) -> Result<Layer> {
        ensure!(self.layers.iter().all(|layer| *layer == self.layers[0]), "the format needs layers that all have the same sizes");
        Ok(self.layers[0])
    }

    /// RoPE's θ, if it has no scaling.
    pub(super) fn plain_theta(&self) -> Option<f32> {
        self.rotary.as_ref().filter(|rotary| rotary.scaling == Scaling::None).map(|rotary| rotary.theta)
    }
}

impl Layer {
    /// Fails unless a model can have this layer.
    pub(super) fn checked(self) -> Result<Self> {
        let Heads { query, kv, size } = self.heads;
        ensure!(query.is_multiple_of(kv), "{query} query heads cannot share {kv} key/value heads evenly");
        ensure!(self.ffn.max(query * size) <= MAX_SIZE, "a layer is wider than the limit of {MAX_SIZE}");
        Ok(self)
    }

    /// `count` layers like this one.
    pub(super) fn repeat(self, count: usize) -> Result<Vec<Self>> {
        ensure!(count <= MAX_LAYERS, "{count} layers are more than the limit of {MAX_LAYERS}");
        Ok(vec![self.checked()?; count])
    }
}

/// The size of each head where a file leaves it to be worked out.
pub(super) fn head_size(width: usize, heads: usize) -> Result<usize> {
    ensure!(width.is_multiple_of(heads), "a width of {width} does not divide into {heads} heads");
    Ok(width / heads)
}

impl Rotary {
    /// The scaled frequencies for heads of this size, which must be even.
    pub fn rope(&self, head_size: usize) -> Result<Rope> {
        ensure!(head_size.is_multiple_of(2), "RoPE turns pairs of channels, but a head has {head_size}");
        let frequency = |pair| self.scaling.apply(pair, 1.0 / self.theta.powf((2 * pair) as f32 / head_size as f32));
        Ok(Rope { frequencies: (0..head_size / 2).map(frequency).collect(), pairing: self.pairing })
    }
}

impl Scaling {
    fn apply(&self, pair: usize, frequency: f32) -> f32 {
        match *self {
            Self::None => frequency,
            Self::Divisors(ref divisors) => frequency / divisors[pair],
            Self::Llama3 { factor, low, high, original_context } => {
                let kept = ((original_context as f32 * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }
    }
}
