//! OpenELM: Llama's block with fused projections and a norm on each head of q and k. Every layer has its own sizes.

use super::llama::Llama;
use crate::{
    format::json::{Json, MAX_SIZE, real},
    graph::{Activation, Heads},
    model::architecture::{Architecture, Family, GgufReader, GgufWriter, Layer, Module, Rotary, Sizes},
};
use anyhow::{Context, Result, ensure};
use serde_json::json;

/// No `config.json` states it.
const NORM_EPS: f32 = 1e-6;

/// It has Llama's settings, and its own modules.
#[derive(Debug, PartialEq)]
pub struct OpenElm(pub Llama);

impl Architecture for OpenElm {
    fn family() -> Family {
        Family {
            prefix: "transformer.",
            buffers: &[".inv_freq", ".causal_mask"],
            gguf_names: &[
                ("token_embeddings", "token_embd"),
                ("attn_norm", "attn_norm"),
                ("attn.qkv_proj", "attn_qkv"),
                ("attn.q_norm", "attn_q_norm"),
                ("attn.k_norm", "attn_k_norm"),
                ("attn.out_proj", "attn_output"),
                ("ffn_norm", "ffn_norm"),
                ("ffn.proj_1", "ffn_gate+ffn_up"),
                ("ffn.proj_2", "ffn_down"),
            ],
            ..Family::new("openelm", "OpenELMForCausalLM")
        }
    }

    fn build(&self, m: &mut Module) {
        let (&Llama { ref layers, norm_eps, ref rotary }, width) = (&self.0, m.sizes.width);
        let x = m.embed_tokens("token_embeddings");
        let x = m.layers("layers", layers.len(), x, |m, index, x| {
            let layer = layers[index];
            let h = m.rms_norm("attn_norm", x, norm_eps);
            let [q, k, v] = m.fused_linear("attn.qkv_proj", h, layer.qkv_widths(), false);
            let q = m.head_norm("attn.q_norm", q, layer.heads.size, norm_eps);
            let k = m.head_norm("attn.k_norm", k, layer.heads.size, norm_eps);
            let (q, k) = m.rope(q, k, rotary);
            let h = m.attention(q, k, v, layer.heads);
            let h = m.linear("attn.out_proj", h, width);
            let x = m.add(x, h);

            let h = m.rms_norm("ffn_norm", x, norm_eps);
            let [gate, up] = m.fused_linear("ffn.proj_1", h, [layer.ffn; 2], false);
            let h = m.gated(gate, up, Activation::Silu);
            let h = m.linear("ffn.proj_2", h, width);
            m.add(x, h)
        });
        let x = m.select_rows(x);
        let x = m.rms_norm("norm", x, norm_eps);
        m.lm_head(x);
    }

    fn from_json(json: &Json) -> Result<(Sizes, Self)> {
        json.allow("activation_fn_name", &["swish", "silu"])?;
        json.allow("normalization_layer_name", &["rms_norm"])?;
        json.allow("ffn_with_glu", &[true])?;
        // The family's own default is false.
        ensure!(json.get("normalize_qk_projections")? == Some(true), "`normalize_qk_projections` must be true");
        let (width, size, count) = (json.size("model_dim")?, json.size("head_dim")?, json.size("num_transformer_layers")?);
        let divisor = json.optional_size("ffn_dim_divisor")?.unwrap_or(256);
        let (query, kv) = (json.sizes("num_query_heads", count)?, json.sizes("num_kv_heads", count)?);
        let layers = multipliers(json, count)?.into_iter().enumerate().map(|(index, multiplier)| Layer {
            heads: Heads { query: query[index], kv: kv[index], size },
            ffn: ffn(multiplier * width as f64, divisor),
        });
        let theta = json.positive("rope_freq_constant")?.unwrap_or(10_000.0);
        let (vocab, context) = (json.size("vocab_size")?, json.size("max_context_length")?);
        let sizes = Sizes { vocab, context, width, tied: json.get("share_input_output_layers")?.unwrap_or(false) };
        Ok((sizes, Self::new(layers.map(Layer::checked).collect::<Result<_>>()?, theta)?))
    }

    fn to_json(&self, sizes: Sizes) -> Result<Json> {
        let (divisor, multipliers, theta) = self.stored_settings(sizes.width)?;
        let heads = Vec::from_iter(self.0.layers.iter().map(|layer| layer.heads));
        Ok(Json::from(json!({
            "model_dim": sizes.width,
            "num_transformer_layers": heads.len(),
            "head_dim": heads[0].size,
            "num_gqa_groups": heads[0].group(),
            "num_query_heads": Vec::from_iter(heads.iter().map(|heads| heads.query)),
            "num_kv_heads": Vec::from_iter(heads.iter().map(|heads| heads.kv)),
            "qkv_multipliers": self.qkv_multipliers(sizes.width).map(real),
            "ffn_dim_divisor": divisor,
            "ffn_multipliers": multipliers,
            "ffn_with_glu": true,
            "activation_fn_name": "swish",
            "normalization_layer_name": "rms_norm",
            "normalize_qk_projections": true,
            "max_context_length": sizes.context,
            "rope_max_length": 2 * sizes.context,
            "rope_freq_constant": theta,
            "share_input_output_layers": sizes.tied,
        })))
    }

    fn from_gguf(gguf: &mut GgufReader) -> Result<Self> {
        Llama::from_gguf(gguf).map(Self)
    }

    fn to_gguf(&self, gguf: &mut GgufWriter) -> Result<()> {
        self.0.to_gguf(gguf)
    }
}

impl OpenElm {
    pub fn new(layers: Vec<Layer>, theta: f32) -> Result<Self> {
        Ok(Self(Llama { rotary: Rotary::new(layers[0].heads.size, theta)?, norm_eps: NORM_EPS, layers }))
    }

    /// A divisor and multipliers that give the layers' widths with no rounding, and θ as a whole number.
    pub fn stored_settings(&self, width: usize) -> Result<(usize, Vec<f64>, i32)> {
        let Llama { layers, norm_eps, rotary } = &self.0;
        let theta = rotary.plain_theta().context("OpenELM's files hold no RoPE scaling")?;
        ensure!(theta as i32 as f32 == theta, "OpenELM's files hold a whole RoPE θ, not {theta}");
        ensure!(*norm_eps == NORM_EPS, "OpenELM's files imply a norm ε of {NORM_EPS:e}, not {norm_eps:e}");
        let divisor = (1..=256).rfind(|&divisor| layers.iter().all(|layer| layer.ffn.is_multiple_of(divisor))).unwrap_or(1);
        Ok((divisor, layers.iter().map(|layer| layer.ffn as f64 / width as f64).collect(), theta as i32))
    }

    /// The channels of q over the width, in the first and the last layer. Files state them, and nothing here reads them.
    pub fn qkv_multipliers(&self, width: usize) -> [f32; 2] {
        [0, self.0.layers.len() - 1].map(|index| self.0.layers[index].qkv_widths()[0] as f32 / width as f32)
    }
}

/// The multiple of `divisor` that is nearest to `wanted`.
pub fn round_ffn(wanted: f64, divisor: usize) -> usize {
    ((wanted / divisor as f64 + 0.5) as usize).clamp(1, 2 * MAX_SIZE) * divisor
}

/// As [`round_ffn`], but never a tenth below `wanted`.
pub fn ffn(wanted: f64, divisor: usize) -> usize {
    let rounded = round_ffn(wanted, divisor);
    if (rounded as f64) < 0.9 * wanted { rounded + divisor } else { rounded }
}

/// Two multipliers stand for an even ramp between them, rounded to two decimals.
fn multipliers(json: &Json, count: usize) -> Result<Vec<f64>> {
    const KEY: &str = "ffn_multipliers";
    match json.get::<Vec<f64>>(KEY).ok().flatten().as_deref() {
        Some(&[first, last]) if count > 2 => {
            let ramp = |index| first + (last - first) * index as f64 / (count - 1) as f64;
            Ok((0..count).map(|index| (100.0 * ramp(index)).round_ties_even() / 100.0).collect())
        }
        _ => json.per_layer(KEY, count),
    }
}
