//! What GPT-2 stores.

use super::{Family, Layout, Spec};
use crate::{
    checkpoint::{Config, Layer, config::head_size, json::Json},
    graph::Heads,
};
use anyhow::Result;

pub(super) const SPEC: Spec = Spec {
    model_type: "gpt2",
    prefix: "transformer.",
    embedding: "transformer.wte.weight",
    transposed: true,
    buffers: &[".attn.bias", ".attn.masked_bias"],
    config,
    layout,
};

fn config(json: &Json) -> Result<Config> {
    json.allow("activation_function", &["gelu_new", "gelu_pytorch_tanh", "gelu_fast"])?;
    json.allow("scale_attn_weights", &[true])?;
    json.refuse(&["scale_attn_by_inverse_layer_idx", "add_cross_attention"])?;
    let (width, count) = (json.size("n_embd")?, json.size("n_head")?);
    let heads = Heads { query: count, kv: count, size: head_size(width, count)? };
    Ok(Config {
        family: Family::Gpt2,
        vocab: json.size("vocab_size")?,
        context: json.size("n_positions")?,
        width,
        layers: Layer { heads, ffn: json.optional_size("n_inner")?.unwrap_or(4 * width) }.repeat(json.size("n_layer")?)?,
        norm_eps: json.positive("layer_norm_epsilon")?.unwrap_or(1e-5),
        rotary: None,
        tied: json.get("tie_word_embeddings")?.unwrap_or(true),
    })
}

fn layout(config: &Config, layout: &mut Layout) {
    let width = config.width;
    layout.table("transformer.wpe", config.context, width);
    for (index, &Layer { ffn, .. }) in config.layers.iter().enumerate() {
        layout.scope = format!("transformer.h.{index}.");
        for norm in ["ln_1", "ln_2"] {
            layout.gain(norm, width);
            layout.bias(norm, width);
        }
        let attention = [("attn.c_attn", 3 * width, width), ("attn.c_proj", width, width)];
        for (linear, rows, cols) in attention.into_iter().chain([("mlp.c_fc", ffn, width), ("mlp.c_proj", width, ffn)]) {
            layout.matrix(linear, rows, cols);
            layout.bias(linear, rows);
        }
    }
    layout.scope = "transformer.".into();
    layout.gain("ln_f", width);
    layout.bias("ln_f", width);
}
