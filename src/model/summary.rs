//! A model's shape and size, from its headers alone.

use super::{
    Checkpoint, Role,
    architecture::{LayerType, Module},
};
use crate::{
    graph::{CacheType, Heads, Math, Op, Recurrent},
    text::TokenizerSource,
};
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
    /// How each layer mixes positions: `full_attention`, `sliding_attention`, `linear_attention` or `conv`.
    pub layer_types: Vec<&'static str>,
    /// The query heads of each layer, or 0 where it has no attention.
    pub heads: Vec<usize>,
    /// The key/value heads of each layer.
    pub kv_heads: Vec<usize>,
    /// Channels inside each layer's feed-forward network, or inside one expert where it has only those.
    pub ffn: Vec<usize>,
    /// The experts of a layer, or 0 in a dense model.
    pub experts: usize,
    /// Channels in the largest head.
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
    /// Keys and values of all layers that have their own: 2 bytes each with fast math, and 4 with exact.
    pub cache_bytes_per_token: u64,
    /// The weights, the cache for a full context or window, and one recurrent state. Activations come on top, and depend on the device.
    pub memory_bytes: u64,
}

impl Checkpoint {
    /// `math` decides the size of the cache.
    pub fn summary(&self, math: Math) -> Summary {
        self.summary_with(CacheType::or_default(None, math))
    }

    pub(crate) fn summary_with(&self, cache: CacheType) -> Summary {
        let element_bytes = match cache {
            CacheType::F32 => 4,
            CacheType::F16 => 2,
            CacheType::Q8 => 1,
        };
        let config = &self.config;
        let mut types = BTreeMap::new();
        for tensor in self.tensors.values() {
            *types.entry(tensor.dtype().name()).or_default() += tensor.size() as u64;
        }
        let module = config.module();
        let layers = layers(&module);
        let each = |field: fn(&Layer) -> usize| layers.iter().map(field).collect::<Vec<_>>();
        let slot = |layer: &Layer| layer.heads.kv_slot_bytes(1, element_bytes) as u64;
        let state_bytes = 4 * module.nodes().iter().map(|node| state_floats(&node.op) as u64).sum::<u64>();
        let (weight_bytes, caches) = (types.values().sum(), layers.iter().filter(|layer| layer.cached > 0));
        Summary {
            format: self.format.clone(),
            family: config.family.name(),
            layers: layers.len(),
            width: config.width,
            layer_types: layers.iter().map(|layer| layer.kind.into()).collect(),
            heads: each(|layer| layer.heads.query),
            kv_heads: each(|layer| layer.heads.kv),
            ffn: each(|layer| layer.ffn),
            experts: module.layout.iter().find_map(|param| param.experts).unwrap_or(0),
            head_size: layers.iter().map(|layer| layer.heads.size).fold(0, usize::max),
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
            cache_bytes_per_token: caches.clone().map(slot).sum(),
            memory_bytes: caches
                .map(|layer| slot(layer) * layer.cached as u64)
                .fold(weight_bytes + state_bytes, u64::saturating_add),
        }
    }
}

/// The state that an op keeps for one sequence.
fn state_floats(op: &Op) -> usize {
    match op {
        Op::Recurrent(Recurrent::Conv { conv, .. }) => conv.channels * (conv.taps - 1),
        Op::Recurrent(Recurrent::DeltaRule { rule, .. }) => rule.heads.value * rule.heads.key_size * rule.heads.value_size,
        _ => 0,
    }
}

#[derive(Clone, Copy)]
struct Layer {
    kind: LayerType,
    heads: Heads,
    ffn: usize,
    /// The most positions in its own KV cache, or 0 if it has none.
    cached: usize,
}

/// Each layer, as its ops and tensors show it.
fn layers(module: &Module) -> Vec<Layer> {
    let mut layers =
        vec![Layer { kind: LayerType::Conv, heads: Heads { query: 0, kv: 0, size: 0 }, ffn: 0, cached: 0 }; module.layer_count()];
    for param in module.layout.iter().filter(|param| param.role == Role::Matrix) {
        let Some(layer) = param.layer.map(|index| &mut layers[index]) else { continue };
        match param.kind {
            "ffn_down" => layer.ffn = param.cols,
            "ffn_down_exps" if layer.ffn == 0 => layer.ffn = param.cols,
            "ssm_out" => layer.kind = LayerType::LinearAttention,
            _ => {}
        }
    }
    for (value, node) in module.values() {
        if let (Op::Attention { spec, .. }, Some(index)) = (&node.op, node.layer) {
            let kind = if spec.window.is_some() { LayerType::SlidingAttention } else { LayerType::FullAttention };
            let cached = if module.cache_owner(value) == value { spec.max_keys().min(module.sizes.context) } else { 0 };
            layers[index] = Layer { kind, heads: spec.heads, cached, ..layers[index] };
        }
    }
    layers
}
