//! Qwen3.5-MoE: Qwen3.5 with a mixture of experts in each layer, beside one gated expert that every token takes.

use super::qwen3_5::Qwen35;
use crate::{
    format::json::Json,
    graph::Activation,
    model::architecture::{Architecture, Experts, ExpertsForm, Family, GgufReader, GgufWriter, Module, Sizes},
};
use anyhow::Result;
use serde_json::json;

const SHARED_FFN: &str = "expert_shared_feed_forward_length";

#[derive(Debug, PartialEq)]
pub struct Qwen35Moe {
    /// The feed-forward width of its layers is that of the shared expert.
    dense: Qwen35,
    experts: Experts,
}

impl Architecture for Qwen35Moe {
    fn family() -> Family {
        Family {
            wrappers: &["qwen3_5_moe"],
            gguf_architecture: "qwen35moe",
            gguf_names: Qwen35::family().gguf_names,
            ..Family::new("qwen3_5_moe_text", "Qwen3_5MoeForCausalLM")
        }
    }

    fn build(&self, m: &mut Module) {
        self.dense.build_with(m, |m, layer, x| {
            let scores = m.linear("mlp.gate", x, self.experts.count);
            let gate = m.linear("mlp.shared_expert_gate", x, 1);
            let shared = m.gated_mlp("mlp.shared_expert", x, layer.ffn, Activation::Silu);
            let shared = m.gated(gate, shared, Activation::Sigmoid);
            let routed = m.experts("mlp.experts", x, scores, self.experts, ExpertsForm::new(Activation::Silu));
            m.add(shared, routed)
        });
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        json.allow("norm_topk_prob", &[true])?;
        json.allow("decoder_sparse_step", &[1])?;
        json.refuse(&["mlp_only_layers"])?;
        let json = json.with_defaults(json!({
            "num_key_value_heads": 2, "moe_intermediate_size": 512, "shared_expert_intermediate_size": 512, "num_experts_per_tok": 8,
        }));
        let shared = json!({"intermediate_size": json.size("shared_expert_intermediate_size")?});
        let (sizes, dense) = Qwen35::from_json(&json.clone().with(Some(shared.into())))?;
        Ok((sizes, Self { dense, experts: Experts::from_json(&json, "num_experts_per_tok", "moe_intermediate_size")? }))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        let (mut json, Experts { count, used, ffn }) = (self.dense.to_json(sizes)?, self.experts);
        let keys = json!({
            "shared_expert_intermediate_size": json.0.remove("intermediate_size"),
            "num_experts": count,
            "num_experts_per_tok": used,
            "moe_intermediate_size": ffn,
        });
        Ok(json.with(Some(keys.into())))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        let (mut dense, ffn) = (Qwen35::from_gguf(gguf)?, gguf.take_size(SHARED_FFN)?);
        dense.llama.layers.iter_mut().for_each(|layer| layer.ffn = ffn);
        Ok(Self { dense, experts: Experts::from_gguf(gguf)? })
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        gguf.size(SHARED_FFN, self.dense.llama.layers[0].ffn);
        self.experts.to_gguf(gguf);
        self.dense.to_gguf(gguf)
    }
}
