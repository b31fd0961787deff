//! A family's own keys in a GGUF file. Their names here leave out the `{architecture}.` that they start with.

use super::{Family, Layer, head_size};
use crate::{
    format::{
        gguf::{Field, Writer},
        json::Json,
    },
    graph::Heads,
    tensor::Tensor,
};
use anyhow::{Context, Result, ensure};
use std::collections::BTreeMap;

pub const LAYER_NORM_EPS: &str = "attention.layer_norm_epsilon";
pub const RMS_NORM_EPS: &str = "attention.layer_norm_rms_epsilon";
pub const SLIDING_WINDOW: &str = "attention.sliding_window";
pub const SLIDING_PATTERN: &str = "attention.sliding_window_pattern";

pub struct GgufReader<'a> {
    pub family: Family,
    /// The model's channels between layers.
    pub width: usize,
    pub keys: &'a mut Json,
    pub tensors: &'a mut BTreeMap<String, Tensor>,
}

impl GgufReader<'_> {
    pub fn positive(&self, name: &str) -> Result<f32> {
        let key = self.family.gguf_key(name);
        self.keys.positive(&key)?.with_context(|| format!("`{key}` is missing"))
    }

    /// Removes the key, so that a setting which other families lack is not refused afterwards.
    pub fn take_size(&mut self, name: &str) -> Result<usize> {
        let key = self.family.gguf_key(name);
        self.keys.size(&key).inspect(|_| drop(self.keys.0.remove(&key)))
    }

    /// Removes the key as [`Self::take_size`] does, if the file has it.
    pub fn take<T: serde::de::DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let key = self.family.gguf_key(name);
        self.keys.get(&key).inspect(|_| drop(self.keys.0.remove(&key)))
    }

    pub fn layers(&self) -> Result<Vec<Layer>> {
        let (keys, key) = (&*self.keys, |name| self.family.gguf_key(name));
        let count = keys.size(&key("block_count"))?;
        // A model whose every layer has experts may state no other width.
        let ffn = ["feed_forward_length", "expert_feed_forward_length"].map(key);
        let ffn = keys.sizes(ffn.iter().find(|key| keys.is_set(key)).unwrap_or(&ffn[0]), count)?;
        let (query, kv) = (keys.sizes(&key("attention.head_count"), count)?, key("attention.head_count_kv"));
        let kv = if keys.0.contains_key(&kv) { keys.per_layer(&kv, count)? } else { query.clone() };
        ensure!(self.family.is_hybrid || !kv.contains(&0), "`{}` is 0, but must be above 0", key("attention.head_count_kv"));
        let size = keys.optional_size(&key("attention.key_length"))?.map_or_else(|| head_size(self.width, query[0]), Ok)?;
        keys.allow(&key("attention.value_length"), &[size])?;
        (0..count)
            .map(|index| Layer { heads: Heads { query: query[index], kv: kv[index], size }, ffn: ffn[index] }.checked())
            .collect()
    }
}

pub struct GgufWriter<'a> {
    pub family: Family,
    pub writer: &'a mut Writer,
}

impl GgufWriter<'_> {
    pub fn key(&mut self, name: &str, value: impl Field) {
        self.writer.key(&self.family.gguf_key(name), value);
    }

    pub fn size(&mut self, name: &str, size: usize) {
        self.key(name, size as u32);
    }

    pub fn layers(&mut self, layers: &[Layer]) {
        self.size("block_count", layers.len());
        self.size("attention.key_length", layers[0].heads.size);
        self.size("attention.value_length", layers[0].heads.size);
        let mut per_layer = |name, field: fn(&Layer) -> usize| match layers.iter().all(|layer| field(layer) == field(&layers[0]))
        {
            true => self.size(name, field(&layers[0])),
            false => self.key(name, Vec::from_iter(layers.iter().map(|layer| field(layer) as i32))),
        };
        per_layer("feed_forward_length", |layer| layer.ffn);
        per_layer("attention.head_count", |layer| layer.heads.query);
        per_layer("attention.head_count_kv", |layer| layer.heads.kv);
    }
}
