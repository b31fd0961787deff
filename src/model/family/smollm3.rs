//! SmolLM3: Llama with no rotary positions in some layers (NoPE).

use super::llama::{Llama, qkv};
use crate::{
    format::json::Json,
    graph::Pairing,
    model::architecture::{Architecture, Family, GgufReader, GgufWriter, Module, Sizes},
};
use anyhow::{Result, ensure};
use serde_json::json;

/// Every fourth layer has no RoPE, unless a `config.json` says otherwise. GGUF has no key for this.
const NO_ROPE_INTERVAL: usize = 4;

#[derive(Debug, PartialEq)]
pub struct SmolLm3 {
    llama: Llama,
    /// For each layer, whether it rotates q and k.
    uses_rope: Vec<bool>,
}

fn uses_rope(llama: &Llama, interval: usize) -> Vec<bool> {
    (1..=llama.layers.len()).map(|number| !number.is_multiple_of(interval)).collect()
}

impl Architecture for SmolLm3 {
    fn family() -> Family {
        Family { gguf_pairing: Pairing::Interleaved, ..Family::new("smollm3", "SmolLM3ForCausalLM") }
    }

    fn build(&self, m: &mut Module) {
        self.llama.build_with(m, |m, index, layer, x| {
            let [q, k, v] = qkv(m, layer, x, Module::linear);
            let (q, k) = if self.uses_rope[index] { m.rope(q, k, &self.llama.rotary) } else { (q, k) };
            m.attention(q, k, v, layer.heads)
        });
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        let defaults = json!({"num_key_value_heads": 4, "rope_theta": 2e6, "tie_word_embeddings": true});
        let (sizes, llama) = Llama::from_json(&json.with_defaults(defaults))?;
        let uses_rope = if json.is_set("no_rope_layers") {
            // Despite the key's name, 1 marks a layer with RoPE.
            json.per_layer::<u8>("no_rope_layers", llama.layers.len())?.iter().map(|&flag| flag != 0).collect()
        } else {
            uses_rope(&llama, json.optional_size("no_rope_layer_interval")?.unwrap_or(NO_ROPE_INTERVAL))
        };
        Ok((sizes, Self { llama, uses_rope }))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        let flags = Vec::from_iter(self.uses_rope.iter().copied().map(u8::from));
        // The default padding token of `transformers` may lie outside the vocabulary.
        Ok(self.llama.to_json(sizes)?.with_defaults(json!({"no_rope_layers": flags, "pad_token_id": null})))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        Llama::from_gguf(gguf).map(|llama| Self { uses_rope: uses_rope(&llama, NO_ROPE_INTERVAL), llama })
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        ensure!(
            self.uses_rope == uses_rope(&self.llama, NO_ROPE_INTERVAL),
            "GGUF cannot hold this model's `no_rope_layers`, since it implies that every fourth layer has no RoPE; name a folder"
        );
        self.llama.to_gguf(gguf)
    }
}
