//! Phi-3, Phi-4 and Phi-4-mini: Mistral with fused projections. RoPE may rotate part of a head, and may be LongRoPE.

use super::{llama::Llama, mistral::Mistral};
use crate::{
    format::json::Json,
    graph::Activation,
    model::architecture::{Architecture, Family, GgufReader, GgufWriter, Layer, Module, Rotary, Sizes},
};
use anyhow::Result;
use serde_json::json;

/// It has Mistral's settings, and its own modules.
#[derive(Debug, PartialEq)]
pub struct Phi3(Mistral);

impl Architecture for Phi3 {
    fn family() -> Family {
        let gguf_names = &[("self_attn.qkv_proj", "attn_qkv"), ("mlp.gate_up_proj", "ffn_up")];
        Family { gguf_names, ..Family::new("phi3", "Phi3ForCausalLM") }
    }

    fn build(&self, m: &mut Module) {
        let attention = |m: &mut Module, _, layer: Layer, x| {
            let qkv = m.fused_linear("self_attn.qkv_proj", x, layer.qkv_widths(), false);
            self.0.attend(m, layer, qkv)
        };
        self.0.llama.build_with_ffn(m, attention, |m, layer, x| {
            let [gate, up] = m.fused_linear("mlp.gate_up_proj", x, [layer.ffn; 2], false);
            let h = m.gated(gate, up, Activation::Silu);
            m.linear("mlp.down_proj", h, m.sizes.width)
        });
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        json.allow("hidden_act", &["silu"])?;
        let mut json = json.with_defaults(json!({"rms_norm_eps": 1e-5, "original_max_position_embeddings": 4096}));
        // Some of the first checkpoints call LongRoPE `yarn`.
        if let Some(scaling) = json.0.get_mut("rope_scaling").filter(|scaling| scaling["type"] == "yarn") {
            scaling["rope_type"] = "longrope".into();
        }
        let (sizes, llama) = Llama::read(&json, Rotary::partial_from_json)?;
        Ok((sizes, Self(Mistral { llama, window: json.optional_size("sliding_window")? })))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        self.0.to_json(sizes)
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        Mistral::with_gguf_window(Llama::read_gguf(gguf, GgufReader::partial_rotary)?, gguf).map(Self)
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        self.0.to_gguf(gguf)
    }
}
