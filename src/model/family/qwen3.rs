//! Qwen3: Llama with a norm on each head of q and k.

use super::llama::{Llama, qkv};
use crate::{
    format::json::Json,
    graph::Value,
    model::architecture::{Architecture, Family, GgufReader, GgufWriter, HEAD, Layer, Module, Param, Sizes},
};
use anyhow::Result;
use serde_json::json;

#[derive(Debug, PartialEq)]
pub struct Qwen3(Llama);

pub fn attention(m: &mut Module, llama: &Llama, layer: Layer, x: Value) -> Value {
    let [q, k, v] = qkv(m, layer, x, Module::linear);
    let q = m.head_norm("self_attn.q_norm", q, layer.heads.size, llama.norm_eps);
    let k = m.head_norm("self_attn.k_norm", k, layer.heads.size, llama.norm_eps);
    let (q, k) = m.rope(q, k, &llama.rotary);
    m.attention(q, k, v, layer.heads)
}

impl Architecture for Qwen3 {
    fn family() -> Family {
        Family::new("qwen3", "Qwen3ForCausalLM")
    }

    fn build(&self, m: &mut Module) {
        self.0.build_with(m, |m, _, layer, x| attention(m, &self.0, layer, x));
    }

    fn sort(&self, layout: &mut [Param]) {
        layout.sort_by_key(|param| (param.name == HEAD, matches!(param.kind, "attn_q_norm" | "attn_k_norm")));
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        let json = Json::from(json!({"head_dim": 128})).with(Some(json.clone()));
        Llama::from_json(&json).map(|(sizes, llama)| (sizes, Self(llama)))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        self.0.to_json(sizes)
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        Llama::from_gguf(gguf).map(Self)
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        self.0.to_gguf(gguf)
    }
}
