//! A model's shape and size, from its headers alone.

use super::{Checkpoint, Layer, TokenizerSource};
use crate::graph::Math;
use serde::Serialize;
use std::collections::BTreeMap;

/// What `inspect` says of a whole model.
#[derive(Clone, Debug, Serialize)]
pub struct Summary {
    pub format: String,
    pub family: &'static str,
    pub layers: usize,
    pub width: usize,
    /// For each layer, as are `kv_heads` and `ffn`.
    pub heads: Vec<usize>,
    pub kv_heads: Vec<usize>,
    pub ffn: Vec<usize>,
    pub head_size: usize,
    pub vocab: usize,
    pub context: usize,
    pub tied: bool,
    /// Its file, or `bytes`.
    pub tokenizer: Option<String>,
    pub parameters: usize,
    /// The bytes of weights in each type.
    pub types: BTreeMap<&'static str, u64>,
    pub weight_bytes: u64,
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
        let each = |field: fn(&Layer) -> usize| config.layers.iter().map(field).collect::<Vec<_>>();
        let cached = each(|layer| 2 * layer.heads.kv * layer.heads.size).into_iter().sum::<usize>() as u64;
        let (weight_bytes, cache_bytes_per_token) = (types.values().sum(), cached * if math == Math::Exact { 4 } else { 2 });
        Summary {
            format: self.format.clone(),
            family: config.family.name(),
            layers: config.layers.len(),
            width: config.width,
            heads: each(|layer| layer.heads.query),
            kv_heads: each(|layer| layer.heads.kv),
            ffn: each(|layer| layer.ffn),
            head_size: config.layers[0].heads.size,
            vocab: config.vocab,
            context: config.context,
            tied: config.tied,
            tokenizer: self.tokenizer.as_ref().map(|source| match source {
                TokenizerSource::File(path) => path.display().to_string(),
                TokenizerSource::Bytes => "bytes".into(),
            }),
            parameters: self.parameters(),
            types,
            weight_bytes,
            cache_bytes_per_token,
            memory_bytes: cache_bytes_per_token.saturating_mul(config.context as u64).saturating_add(weight_bytes),
        }
    }
}
