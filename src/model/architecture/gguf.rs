//! A family's own keys in a GGUF file. Their names here leave out the `{architecture}.` that they start with.

use super::{Family, Layer, Rotary, head_size};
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
const ROPE_DIVISORS: &str = "rope_freqs.weight";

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

    pub fn layers(&self) -> Result<Vec<Layer>> {
        let (keys, key) = (&*self.keys, |name| self.family.gguf_key(name));
        let count = keys.size(&key("block_count"))?;
        let (ffn, query) = (keys.sizes(&key("feed_forward_length"), count)?, keys.sizes(&key("attention.head_count"), count)?);
        let kv = key("attention.head_count_kv");
        let kv = if keys.0.contains_key(&kv) { keys.sizes(&kv, count)? } else { query.clone() };
        let size = keys.optional_size(&key("attention.key_length"))?.map_or_else(|| head_size(self.width, query[0]), Ok)?;
        ["attention.value_length", "rope.dimension_count"].iter().try_for_each(|name| keys.allow(&key(name), &[size]))?;
        (0..count)
            .map(|index| Layer { heads: Heads { query: query[index], kv: kv[index], size }, ffn: ffn[index] }.checked())
            .collect()
    }

    pub fn rotary(&mut self, head_size: usize) -> Result<Rotary> {
        let (keys, key) = (&*self.keys, |name| self.family.gguf_key(name));
        keys.allow(&key("rope.scaling.type"), &["none"])?;
        // With no type, a factor means linear scaling.
        if !keys.0.contains_key(&key("rope.scaling.type")) {
            ["rope.scaling.factor", "rope.scale_linear"].iter().try_for_each(|name| keys.allow(&key(name), &[0.0, 1.0]))?;
        }
        let plain = Rotary::new(head_size, keys.positive(&key("rope.freq_base"))?.unwrap_or(10_000.0))?;
        let Some(stored) = self.tensors.remove(ROPE_DIVISORS) else { return Ok(plain) };
        ensure!(
            (stored.rows(), 2 * stored.cols()) == (1, head_size),
            "`{ROPE_DIVISORS}` is {stored:?}, but a head has {head_size} channels"
        );
        let divisors = stored.to_f32();
        ensure!(
            divisors.iter().all(|divisor| divisor.is_normal() && *divisor > 0.0),
            "`{ROPE_DIVISORS}` must be finite and above 0"
        );
        Ok(plain.with_divisors(divisors))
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
        let mut per_layer = |name, field: fn(&Layer) -> usize| match Layer::uniform(layers) {
            Ok(layer) => self.size(name, field(&layer)),
            Err(_) => self.key(name, Vec::from_iter(layers.iter().map(|layer| field(layer) as i32))),
        };
        per_layer("feed_forward_length", |layer| layer.ffn);
        per_layer("attention.head_count", |layer| layer.heads.query);
        per_layer("attention.head_count_kv", |layer| layer.heads.kv);
    }

    pub fn rotary(&mut self, rotary: &Rotary) -> Result<()> {
        self.size("rope.dimension_count", rotary.head_size());
        self.key("rope.freq_base", rotary.theta);
        if rotary.plain_theta().is_none() {
            self.writer.tensor(ROPE_DIVISORS.into(), &Tensor::from_f32(rotary.head_size() / 2, &rotary.divisors())?, true);
        }
        Ok(())
    }
}
