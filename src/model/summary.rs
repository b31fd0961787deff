//! A model's shape and size, from its headers alone.

use super::{Checkpoint, architecture::Layer};
use crate::{graph::Math, text::TokenizerSource};
use serde::Serialize;
use std::collections::BTreeMap;

/// What `inspect` says of a whole model.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    /// The format that the model was stored in, in words.
    pub format: String,
    /// The `model_type` of its `config.json`.
    pub family: &'static str,
    /// The length of `heads`, `kv_heads` and `ffn`.
    pub layers: usize,
    /// Channels between layers.
    pub width: usize,
    /// The query heads of each layer.
    pub heads: Vec<usize>,
    /// The key/value heads of each layer.
    pub kv_heads: Vec<usize>,
    /// Channels inside the feed-forward network.
    pub ffn: Vec<usize>,
    /// Channels in a head, the same in every layer.
    pub head_size: usize,
    /// Rows of the embedding.
    pub vocab: usize,
    /// The most positions that a sequence may have.
    pub context: usize,
    /// Whether the head is the embedding.
    pub tied: bool,
    /// The tokenizer's file, or `bytes`.
    pub tokenizer: Option<String>,
    /// A tied head counts once.
    pub parameters: usize,
    /// The bytes of weights in each type.
    pub types: BTreeMap<&'static str, u64>,
    /// The sum of `types`.
    pub weight_bytes: u64,
    /// Keys and values of all layers: 2 bytes each with fast math, and 4 with exact.
    pub cache_bytes_per_token: u64,
    /// The weights, and the cache for a full context. Activations come on top, and depend on the device.
    pub memory_bytes: u64,
}

impl Checkpoint {
    /// `math` decides the size of the cache.
    pub fn summary(&self, math: Math) -> Summary {
        let config = &self.config;
        let mut types = BTreeMap::new();
        for tensor in self.tensors.values() {
            *types.entry(tensor.dtype().name()).or_default() += tensor.size() as u64;
        }
        let layers = config.module().layer_sizes();
        let each = |field: fn(&Layer) -> usize| layers.iter().map(field).collect::<Vec<_>>();
        let cached = each(|layer| layer.heads.kv_slot_bytes(1, 1)).into_iter().sum::<usize>() as u64;
        let (weight_bytes, cache_bytes_per_token) = (types.values().sum(), cached * if math == Math::Exact { 4 } else { 2 });
        Summary {
            format: self.format.clone(),
            family: config.family.name(),
            layers: layers.len(),
            width: config.width,
            heads: each(|layer| layer.heads.query),
            kv_heads: each(|layer| layer.heads.kv),
            ffn: each(|layer| layer.ffn),
            head_size: layers[0].heads.size,
            vocab: config.vocab,
            context: config.context,
            tied: config.tied,
            tokenizer: self.tokenizer.as_ref().map(|source| match source {
                TokenizerSource::Bytes => "bytes".into(),
                _ => source.to_string(),
            }),
            parameters: self.parameters(),
            types,
            weight_bytes,
            cache_bytes_per_token,
            memory_bytes: cache_bytes_per_token.saturating_mul(config.context as u64).saturating_add(weight_bytes),
        }
    }
}
