//! What OpenELM stores. Each layer has its own head counts and feed-forward width.

use super::{Family, Layout, Spec};
use crate::{
    format::json::{Json, MAX_SIZE, real},
    graph::{Heads, Pairing},
    model::{Config, Layer, Rotary, Scaling},
};
use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

pub(super) const SPEC: Spec = Spec {
    model_type: "openelm",
    architecture: "OpenELMForCausalLM",
    prefix: "transformer.",
    layers: "layers",
    embedding: "transformer.token_embeddings.weight",
    transposed: false,
    buffers: &[".inv_freq", ".causal_mask"],
    read,
    write,
    layout,
};

/// No file of the family states it.
pub const NORM_EPS: f32 = 1e-6;

/// The multiple of `divisor` that is nearest to `wanted`.
pub fn round_ffn(wanted: f64, divisor: usize) -> usize {
    ((wanted / divisor as f64 + 0.5) as usize).clamp(1, 2 * MAX_SIZE) * divisor
}

/// As [`round_ffn`], but never a tenth below `wanted`.
pub fn ffn(wanted: f64, divisor: usize) -> usize {
    let rounded = round_ffn(wanted, divisor);
    if (rounded as f64) < 0.9 * wanted { rounded + divisor } else { rounded }
}

/// A divisor and multipliers that give the layers' widths with no rounding, and the whole number that is θ.
pub fn settings(config: &Config) -> Result<(usize, Vec<f64>, i32)> {
    let theta = config.plain_theta().context("OpenELM's files hold no RoPE scaling")?;
    ensure!(theta as i32 as f32 == theta, "OpenELM's files hold a whole RoPE θ, not {theta}");
    ensure!(config.norm_eps == NORM_EPS, "OpenELM's files imply a norm ε of {NORM_EPS:e}, not {:e}", config.norm_eps);
    let divides = |&divisor: &usize| config.layers.iter().all(|layer| layer.ffn.is_multiple_of(divisor));
    let divisor = (1..=256).rfind(divides).unwrap_or(1);
    Ok((divisor, config.layers.iter().map(|layer| layer.ffn as f64 / config.width as f64).collect(), theta as i32))
}

/// The channels of q over the width, in the first and the last layer. Files state them, and nothing here reads them.
pub fn qkv_multipliers(config: &Config) -> [f32; 2] {
    let heads = [0, config.layers.len() - 1].map(|index| config.layers[index].heads);
    heads.map(|heads| (heads.query * heads.size) as f32 / config.width as f32)
}

fn read(json: &Json) -> Result<Config> {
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
    Ok(Config {
        family: Family::OpenElm,
        vocab: json.size("vocab_size")?,
        context: json.size("max_context_length")?,
        width,
        layers: layers.map(Layer::checked).collect::<Result<_>>()?,
        norm_eps: NORM_EPS,
        rotary: Some(Rotary { theta, scaling: Scaling::None, pairing: Pairing::HalfSplit }),
        tied: json.get("share_input_output_layers")?.unwrap_or(false),
    })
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

fn write(config: &Config) -> Result<Value> {
    let (divisor, multipliers, theta) = settings(config)?;
    let heads: Vec<_> = config.layers.iter().map(|layer| layer.heads).collect();
    Ok(json!({
        "model_dim": config.width,
        "num_transformer_layers": heads.len(),
        "head_dim": heads[0].size,
        "num_gqa_groups": heads[0].group(),
        "num_query_heads": Vec::from_iter(heads.iter().map(|heads| heads.query)),
        "num_kv_heads": Vec::from_iter(heads.iter().map(|heads| heads.kv)),
        "qkv_multipliers": qkv_multipliers(config).map(real),
        "ffn_dim_divisor": divisor,
        "ffn_multipliers": multipliers,
        "ffn_with_glu": true,
        "activation_fn_name": "swish",
        "normalization_layer_name": "rms_norm",
        "normalize_qk_projections": true,
        "max_context_length": config.context,
        "rope_max_length": 2 * config.context,
        "rope_freq_constant": theta,
        "share_input_output_layers": config.tied,
    }))
}

fn layout(config: &Config, layout: &mut Layout) {
    let width = config.width;
    for (index, &Layer { heads, ffn }) in config.layers.iter().enumerate() {
        layout.layer = Some(index);
        layout.gain(("attn_norm", "attn_norm"), width);
        layout.matrix(("attn.qkv_proj", "attn_qkv"), (heads.query + 2 * heads.kv) * heads.size, width);
        layout.gain(("attn.q_norm", "attn_q_norm"), heads.size);
        layout.gain(("attn.k_norm", "attn_k_norm"), heads.size);
        layout.matrix(("attn.out_proj", "attn_output"), width, heads.query * heads.size);
        layout.gain(("ffn_norm", "ffn_norm"), width);
        layout.matrix(("ffn.proj_1", "ffn_gate+ffn_up"), 2 * ffn, width);
        layout.matrix(("ffn.proj_2", "ffn_down"), width, ffn);
    }
    layout.layer = None;
    layout.gain(("norm", "output_norm"), width);
}
