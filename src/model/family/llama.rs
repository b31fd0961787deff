//! What Llama stores.

use super::{Family, Layout, Spec};
use crate::{
    format::json::{Json, real},
    graph::{Heads, Pairing},
    model::{Config, Layer, Rotary, Scaling, config::head_size},
};
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

pub(super) const SPEC: Spec = Spec {
    model_type: "llama",
    architecture: "LlamaForCausalLM",
    prefix: "model.",
    layers: "layers",
    embedding: "model.embed_tokens.weight",
    transposed: false,
    buffers: &[".rotary_emb.inv_freq"],
    read,
    write,
    layout,
};

pub(super) fn read(json: &Json) -> Result<Config> {
    json.allow("hidden_act", &["silu", "swish"])?;
    json.refuse(&["attention_bias", "mlp_bias", "use_sliding_window", "rope_interleaved"])?;
    let kinds: Vec<String> = json.get("layer_types")?.unwrap_or_default();
    if let Some(kind) = kinds.iter().find(|kind| *kind != "full_attention") {
        bail!("`layer_types` has `{kind}`, which is not supported");
    }
    let (width, query) = (json.size("hidden_size")?, json.size("num_attention_heads")?);
    let heads = Heads {
        query,
        kv: json.optional_size("num_key_value_heads")?.unwrap_or(query),
        size: json.optional_size("head_dim")?.map_or_else(|| head_size(width, query), Ok)?,
    };
    Ok(Config {
        family: Family::Llama,
        vocab: json.size("vocab_size")?,
        context: json.size("max_position_embeddings")?,
        width,
        layers: Layer { heads, ffn: json.size("intermediate_size")? }.repeat(json.size("num_hidden_layers")?)?,
        norm_eps: json.positive("rms_norm_eps")?.unwrap_or(1e-6),
        rotary: Some(rotary(json)?),
        tied: json.get("tie_word_embeddings")?.unwrap_or(false),
    })
}

/// Older files have `rope_theta` beside `rope_scaling`; newer ones have everything in `rope_parameters`.
fn rotary(json: &Json) -> Result<Rotary> {
    let json = json.clone().with(json.get("rope_parameters")?).with(json.get("rope_scaling")?);
    json.allow("partial_rotary_factor", &[1.0])?;
    let scaling = match json.get::<String>("rope_type")?.or(json.get("type")?).as_deref() {
        None | Some("default") => Scaling::None,
        Some("llama3") => {
            let real = |key| json.positive(key)?.with_context(|| format!("llama3 RoPE scaling needs `{key}`"));
            let (factor, low, high) = (real("factor")?, real("low_freq_factor")?, real("high_freq_factor")?);
            ensure!(low < high, "`low_freq_factor` must be below `high_freq_factor`");
            Scaling::Llama3 { factor, low, high, original_context: json.size("original_max_position_embeddings")? }
        }
        Some(other) => bail!("the RoPE type `{other}` is not supported; shadelm has `default` and `llama3`"),
    };
    Ok(Rotary { theta: json.positive("rope_theta")?.unwrap_or(10_000.0), scaling, pairing: Pairing::HalfSplit })
}

fn write(config: &Config) -> Result<Value> {
    let Layer { heads, ffn } = config.uniform_layer()?;
    let rotary = config.rotary.as_ref().context("the config has no RoPE settings")?;
    let scaling = match rotary.scaling {
        Scaling::None => Value::Null,
        Scaling::Llama3 { factor, low, high, original_context } => json!({
            "rope_type": "llama3",
            "factor": real(factor),
            "low_freq_factor": real(low),
            "high_freq_factor": real(high),
            "original_max_position_embeddings": original_context,
        }),
        Scaling::Divisors(_) => bail!("a config.json cannot hold this model's `rope_freqs`, which are not Llama 3's"),
    };
    // Every version of `transformers` reads the older spelling of RoPE.
    Ok(json!({
        "hidden_size": config.width,
        "num_hidden_layers": config.layers.len(),
        "num_attention_heads": heads.query,
        "num_key_value_heads": heads.kv,
        "head_dim": heads.size,
        "intermediate_size": ffn,
        "max_position_embeddings": config.context,
        "hidden_act": "silu",
        "rms_norm_eps": real(config.norm_eps),
        "rope_theta": real(rotary.theta),
        "rope_scaling": scaling,
        "tie_word_embeddings": config.tied,
    }))
}

pub(super) fn layout(config: &Config, layout: &mut Layout) {
    let width = config.width;
    for (index, &Layer { heads, ffn }) in config.layers.iter().enumerate() {
        layout.layer = Some(index);
        layout.gain(("input_layernorm", "attn_norm"), width);
        layout.matrix(("self_attn.q_proj", "attn_q"), heads.query * heads.size, width);
        layout.matrix(("self_attn.k_proj", "attn_k"), heads.kv * heads.size, width);
        layout.matrix(("self_attn.v_proj", "attn_v"), heads.kv * heads.size, width);
        layout.matrix(("self_attn.o_proj", "attn_output"), width, heads.query * heads.size);
        layout.gain(("post_attention_layernorm", "ffn_norm"), width);
        layout.matrix(("mlp.gate_proj", "ffn_gate"), ffn, width);
        layout.matrix(("mlp.up_proj", "ffn_up"), ffn, width);
        layout.matrix(("mlp.down_proj", "ffn_down"), width, ffn);
    }
    layout.layer = None;
    layout.gain(("norm", "output_norm"), width);
}
