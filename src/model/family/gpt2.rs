//! What GPT-2 stores.

use super::{Family, Layout, Spec};
use crate::{
    format::json::{Json, real},
    graph::Heads,
    model::{Config, Layer, config::head_size},
};
use anyhow::{Result, ensure};
use serde_json::{Value, json};

pub(super) const SPEC: Spec = Spec {
    model_type: "gpt2",
    architecture: "GPT2LMHeadModel",
    prefix: "transformer.",
    layers: "h",
    embedding: "transformer.wte.weight",
    transposed: true,
    buffers: &[".attn.bias", ".attn.masked_bias"],
    read,
    write,
    layout,
};

fn read(json: &Json) -> Result<Config> {
    json.allow("activation_function", &["gelu_new", "gelu_pytorch_tanh", "gelu_fast"])?;
    json.allow("scale_attn_weights", &[true])?;
    json.refuse(&["scale_attn_by_inverse_layer_idx", "add_cross_attention"])?;
    let (vocab, context, width) = (json.size("vocab_size")?, json.size("n_positions")?, json.size("n_embd")?);
    let mut config = standard(vocab, context, width, json.size("n_head")?, json.size("n_layer")?)?;
    if let Some(ffn) = json.optional_size("n_inner")? {
        config.layers.iter_mut().for_each(|layer| layer.ffn = ffn);
    }
    let norm_eps = json.positive("layer_norm_epsilon")?.unwrap_or(config.norm_eps);
    Ok(Config { norm_eps, tied: json.get("tie_word_embeddings")?.unwrap_or(config.tied), ..config })
}

/// A model with these sizes, and otherwise as OpenAI's are.
pub fn standard(vocab: usize, context: usize, width: usize, heads: usize, layers: usize) -> Result<Config> {
    let heads = Heads { query: heads, kv: heads, size: head_size(width, heads)? };
    let layers = Layer { heads, ffn: 4 * width }.repeat(layers)?;
    Ok(Config { family: Family::Gpt2, vocab, context, width, layers, norm_eps: 1e-5, rotary: None, tied: true })
}

fn write(config: &Config) -> Result<Value> {
    let Layer { heads, ffn } = config.uniform_layer()?;
    ensure!(heads.kv == heads.query && heads.query * heads.size == config.width, "GPT-2's heads must fill its width");
    Ok(json!({
        "n_embd": config.width,
        "n_layer": config.layers.len(),
        "n_head": heads.query,
        "n_inner": ffn,
        "n_positions": config.context,
        "activation_function": "gelu_new",
        "layer_norm_epsilon": real(config.norm_eps),
        "tie_word_embeddings": config.tied,
    }))
}

fn layout(config: &Config, layout: &mut Layout) {
    let width = config.width;
    let norm = |layout: &mut Layout, module| {
        layout.gain(module, width);
        layout.bias(module, width);
    };
    let linear = |layout: &mut Layout, module, rows, cols| {
        layout.matrix(module, rows, cols);
        layout.bias(module, rows);
    };
    layout.table(("wpe", "position_embd"), config.context, width);
    for (index, &Layer { ffn, .. }) in config.layers.iter().enumerate() {
        layout.layer = Some(index);
        norm(layout, ("ln_1", "attn_norm"));
        norm(layout, ("ln_2", "ffn_norm"));
        linear(layout, ("attn.c_attn", "attn_qkv"), 3 * width, width);
        linear(layout, ("attn.c_proj", "attn_output"), width, width);
        linear(layout, ("mlp.c_fc", "ffn_up"), ffn, width);
        linear(layout, ("mlp.c_proj", "ffn_down"), width, ffn);
    }
    layout.layer = None;
    norm(layout, ("ln_f", "output_norm"));
}
