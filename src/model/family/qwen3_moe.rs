//! Qwen3-MoE: Qwen3 with a mixture of experts in place of each feed-forward network.

use super::{llama::Llama, qwen3};
use crate::{
    format::json::Json,
    graph::Activation,
    model::architecture::{Architecture, ExpertLayout, Experts, ExpertsForm, Family, GgufReader, GgufWriter, Module, Sizes},
};
use anyhow::{Result, ensure};
use serde_json::json;

#[derive(Debug, PartialEq)]
pub struct Qwen3Moe {
    llama: Llama,
    experts: Experts,
}

impl Qwen3Moe {
    /// Files also state the width of a dense feed-forward network, which no layer has.
    fn new(mut llama: Llama, experts: Experts) -> Self {
        llama.layers.iter_mut().for_each(|layer| layer.ffn = experts.ffn);
        Self { llama, experts }
    }
}

impl Architecture for Qwen3Moe {
    fn family() -> Family {
        Family {
            gguf_architecture: "qwen3moe",
            experts: ExpertLayout::Separate,
            ..Family::new("qwen3_moe", "Qwen3MoeForCausalLM")
        }
    }

    fn build(&self, m: &mut Module) {
        self.llama.build_with_ffn(
            m,
            |m, _, layer, x| qwen3::attention(m, &self.llama, layer, x),
            |m, _, x| {
                let scores = m.linear("mlp.gate", x, self.experts.count);
                m.experts("mlp.experts", x, scores, self.experts, ExpertsForm::new(Activation::Silu))
            },
        );
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        // In `transformers` it is false unless the config has it.
        ensure!(json.is_set("norm_topk_prob"), "`norm_topk_prob` is false, which is not supported; shadelm has [true]");
        json.allow("decoder_sparse_step", &[1])?;
        json.refuse(&["mlp_only_layers"])?;
        let json = json.with_defaults(json!({
            "num_key_value_heads": 4, "intermediate_size": 6144, "moe_intermediate_size": 768, "num_experts_per_tok": 8,
        }));
        let (sizes, llama) = Llama::from_json(&json)?;
        Ok((sizes, Self::new(llama, Experts::from_json(&json, "num_experts_per_tok", "moe_intermediate_size")?)))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        let Experts { count, used, ffn } = self.experts;
        let keys =
            json!({"num_experts": count, "num_experts_per_tok": used, "moe_intermediate_size": ffn, "norm_topk_prob": true});
        Ok(self.llama.to_json(sizes)?.with_defaults(keys))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        Ok(Self::new(Llama::from_gguf(gguf)?, Experts::from_gguf(gguf)?))
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        self.experts.to_gguf(gguf);
        self.llama.to_gguf(gguf)
    }
}
