//! Mistral: Llama whose attention may look back only through a sliding window.

use super::llama::{Llama, qkv};
use crate::{
    format::json::Json,
    graph::{AttentionSpec, Value},
    model::architecture::{Architecture, Family, GgufReader, GgufWriter, Layer, Module, SLIDING_WINDOW, Sizes},
};
use anyhow::Result;
use serde_json::json;
use std::num::NonZeroUsize;

#[derive(Debug, PartialEq)]
pub struct Mistral {
    pub llama: Llama,
    /// How many positions a token sees, its own included. `None` is all of them.
    pub window: Option<usize>,
}

impl Mistral {
    /// In a GGUF file, a window of 0 is none.
    pub fn with_gguf_window(llama: Llama, gguf: &mut GgufReader) -> Result<Self> {
        Ok(Self { llama, window: gguf.take(SLIDING_WINDOW)?.filter(|&window| window > 0) })
    }

    /// RoPE and attention. A window that holds the whole context is no window.
    pub fn attend(&self, m: &mut Module, layer: Layer, [q, k, v]: [Value; 3]) -> Value {
        let window = self.window.filter(|&window| window < m.sizes.context).and_then(NonZeroUsize::new);
        let (q, k) = m.rope(q, k, &self.llama.rotary);
        m.attention_with(q, k, v, AttentionSpec { window, ..AttentionSpec::new(layer.heads) })
    }
}

impl Architecture for Mistral {
    /// llama.cpp calls it `llama`. Without a window, it is one.
    fn family() -> Family {
        let (model_type, class) = ("mistral", "MistralForCausalLM");
        Family {
            model_type,
            class,
            wrappers: &["mistral3"],
            adapts_wrapper: true,
            gguf_marker: Some(SLIDING_WINDOW),
            ..Llama::family()
        }
    }

    fn build(&self, m: &mut Module) {
        self.llama.build_with(m, |m, _, layer, x| {
            let qkv = qkv(m, layer, x, Module::linear);
            self.attend(m, layer, qkv)
        });
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        // With `layer_types`, `transformers` takes the model for another family.
        json.refuse(&["layer_types"])?;
        let json = json.with_defaults(json!({"num_key_value_heads": 8, "sliding_window": 4096}));
        let (sizes, llama) = Llama::from_json(&json)?;
        Ok((sizes, Self { llama, window: json.optional_size("sliding_window")? }))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        Ok(self.llama.to_json(sizes)?.with_defaults(json!({"sliding_window": self.window})))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        Self::with_gguf_window(Llama::from_gguf(gguf)?, gguf)
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        if let Some(window) = self.window {
            gguf.size(SLIDING_WINDOW, window);
        }
        self.llama.to_gguf(gguf)
    }
}
