//! Qwen2 and Qwen2.5: Llama with biases on q, k and v.

use super::llama::{Llama, qkv};
use crate::{
    format::json::Json,
    model::architecture::{Architecture, Family, GgufReader, GgufWriter, HEAD, Module, Param, Role, Sizes},
};
use anyhow::Result;

#[derive(Debug, PartialEq)]
pub struct Qwen2(Llama);

impl Architecture for Qwen2 {
    fn family() -> Family {
        Family::new("qwen2", "Qwen2ForCausalLM")
    }

    fn build(&self, m: &mut Module) {
        self.0.build_with(m, |m, _, layer, x| {
            let [q, k, v] = qkv(m, layer, x, Module::linear_with_bias);
            let (q, k) = m.rope(q, k, &self.0.rotary);
            m.attention(q, k, v, layer.heads)
        });
    }

    fn sort(&self, layout: &mut [Param]) {
        layout.sort_by_key(|param| (param.name == HEAD, param.role == Role::Bias));
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        Llama::from_json(json).map(|(sizes, llama)| (sizes, Self(llama)))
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
