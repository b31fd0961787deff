//! What Qwen stores: Llama's tensors, with biases on q, k and v in Qwen2, and norms on q and k in Qwen3.

use super::{Layout, Spec, llama};
use crate::{
    format::json::Json,
    model::{Config, Layer},
};
use anyhow::Result;
use serde_json::json;

pub(super) const QWEN2: Spec = Spec { model_type: "qwen2", architecture: "Qwen2ForCausalLM", layout: with_biases, ..llama::SPEC };

pub(super) const QWEN3: Spec =
    Spec { model_type: "qwen3", architecture: "Qwen3ForCausalLM", read: read_qwen3, layout: with_norms, ..llama::SPEC };

fn read_qwen3(json: &Json) -> Result<Config> {
    llama::read(&Json::from(json!({"head_dim": 128})).with(Some(json.clone())))
}

fn with_biases(config: &Config, layout: &mut Layout) {
    llama::layout(config, layout);
    for (index, &Layer { heads, .. }) in config.layers.iter().enumerate() {
        layout.layer = Some(index);
        layout.bias(("self_attn.q_proj", "attn_q"), heads.query * heads.size);
        layout.bias(("self_attn.k_proj", "attn_k"), heads.kv * heads.size);
        layout.bias(("self_attn.v_proj", "attn_v"), heads.kv * heads.size);
    }
}

fn with_norms(config: &Config, layout: &mut Layout) {
    llama::layout(config, layout);
    for (index, &Layer { heads, .. }) in config.layers.iter().enumerate() {
        layout.layer = Some(index);
        layout.gain(("self_attn.q_norm", "attn_q_norm"), heads.size);
        layout.gain(("self_attn.k_norm", "attn_k_norm"), heads.size);
    }
}
