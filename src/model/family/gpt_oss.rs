//! gpt-oss: experts with a clamped gate, attention with sinks and a window on every other layer, YaRN, and biases throughout.

use super::llama::{Llama, qkv};
use crate::{
    format::json::{Json, real},
    graph::{Activation, AttentionSpec, Value},
    model::architecture::{
        Architecture, ExpertLayout, Experts, ExpertsForm, Family, GgufReader, GgufWriter, LayerType, Module, Rotary,
        SLIDING_WINDOW, Sizes,
    },
};
use anyhow::{Result, ensure};
use serde_json::json;
use std::num::NonZeroUsize;

/// GGUF has no key for it.
const USUAL_LIMIT: f32 = 7.0;

#[derive(Debug, PartialEq)]
pub struct GptOss {
    llama: Llama,
    experts: Experts,
    layer_types: Vec<LayerType>,
    /// How many positions a token sees in a sliding layer, its own included.
    window: usize,
    /// The gate is clamped from above by this, and `up` from both sides.
    swiglu_limit: f32,
}

impl GptOss {
    /// `x` and the result are `[rows, width]`.
    fn block(&self, m: &mut Module, index: usize, x: Value) -> Value {
        let (layer, norm_eps) = (self.llama.layers[index], self.llama.norm_eps);
        let h = m.rms_norm("input_layernorm", x, norm_eps);
        let [q, k, v] = qkv(m, layer, h, Module::linear_with_bias);
        let (q, k) = m.rope(q, k, &self.llama.rotary);
        let window = NonZeroUsize::new(self.window).filter(|_| self.layer_types[index] == LayerType::SlidingAttention);
        let sinks = Some(m.vector("self_attn.sinks", layer.heads.query, -0.02..0.02));
        let h = m.attention_with(q, k, v, AttentionSpec { window, sinks, ..AttentionSpec::new(layer.heads) });
        let h = m.linear_with_bias("self_attn.o_proj", h, m.sizes.width);
        let x = m.add(x, h);

        let h = m.rms_norm("post_attention_layernorm", x, norm_eps);
        let scores = m.linear_with_bias("mlp.router", h, self.experts.count);
        let form = ExpertsForm { has_bias: true, ..ExpertsForm::new(Activation::ClampedSwiglu(self.swiglu_limit)) };
        let h = m.experts("mlp.experts", h, scores, self.experts, form);
        m.add(x, h)
    }
}

/// The even layers slide.
fn alternating(layers: usize) -> Vec<LayerType> {
    [LayerType::SlidingAttention, LayerType::FullAttention].into_iter().cycle().take(layers).collect()
}

impl Architecture for GptOss {
    fn family() -> Family {
        Family {
            experts: ExpertLayout::Interleaved,
            gguf_architecture: "gpt-oss",
            gguf_names: &[("post_attention_layernorm", "post_attention_norm"), ("self_attn.sinks", "attn_sinks.weight")],
            ..Family::new("gpt_oss", "GptOssForCausalLM")
        }
    }

    fn build(&self, m: &mut Module) {
        let x = m.embed_tokens("embed_tokens");
        let x = m.layers("layers", self.llama.layers.len(), x, |m, index, x| self.block(m, index, x));
        let x = m.select_rows(x);
        let x = m.rms_norm("norm", x, self.llama.norm_eps);
        m.lm_head(x);
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        json.allow("hidden_act", &["silu", "swish"])?;
        json.allow("attention_bias", &[true])?;
        json.allow("swiglu_alpha", &[1.702])?;
        let mut json = json.with_defaults(json!({
            "head_dim": 64, "num_key_value_heads": 8, "rms_norm_eps": 1e-5, "rope_theta": 150_000, "sliding_window": 128,
            "num_experts_per_tok": 4,
        }));
        json.0.remove("attention_bias");
        if !json.is_set("rope_scaling") && !json.is_set("rope_parameters") {
            let yarn = json!({"rope_type": "yarn", "factor": 32, "truncate": false, "original_max_position_embeddings": 4096});
            json.0.insert("rope_scaling".into(), yarn);
        }
        let (sizes, llama) = Llama::read(&json, Rotary::from_json)?;
        let count = llama.layers.len();
        let model = Self {
            experts: Experts::from_json(&json, "num_experts_per_tok", "intermediate_size")?,
            layer_types: LayerType::read(&json, count, &alternating(2))?.unwrap_or_else(|| alternating(count)),
            window: json.size("sliding_window")?,
            swiglu_limit: json.positive("swiglu_limit")?.unwrap_or(USUAL_LIMIT).max(f32::MIN_POSITIVE),
            llama,
        };
        Ok((sizes, model))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        // Without an object here, `transformers` would add YaRN.
        let plain = json!({"rope_scaling": {"rope_type": "default"}});
        Ok(self.llama.to_json(sizes)?.with_defaults(plain).with_defaults(json!({
            "attention_bias": true,
            "num_local_experts": self.experts.count,
            "num_experts_per_tok": self.experts.used,
            "layer_types": self.layer_types,
            "sliding_window": self.window,
            "swiglu_limit": real(self.swiglu_limit),
        })))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        // Older files lack the key, and no published model truncates.
        gguf.keys.0.entry(gguf.family.gguf_key("rope.scaling.yarn_truncate")).or_insert(false.into());
        let (mut llama, experts) = (Llama::from_gguf(gguf)?, Experts::from_gguf(gguf)?);
        gguf.keys.allow(&gguf.family.gguf_key("rope.freq_base_swa"), &[llama.rotary.theta])?;
        llama.layers.iter_mut().for_each(|layer| layer.ffn = experts.ffn);
        let (layer_types, window) = (alternating(llama.layers.len()), gguf.take_size(SLIDING_WINDOW)?);
        Ok(Self { llama, experts, layer_types, window, swiglu_limit: USUAL_LIMIT })
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        let limit = self.swiglu_limit;
        ensure!(limit == USUAL_LIMIT, "`swiglu_limit` is {limit}, and GGUF has only {USUAL_LIMIT}");
        let alternates = self.layer_types == alternating(self.layer_types.len());
        ensure!(alternates, "`layer_types` does not alternate from a sliding layer on, as GGUF needs");
        gguf.size(SLIDING_WINDOW, self.window);
        self.experts.to_gguf(gguf);
        self.llama.to_gguf(gguf)
    }
}
