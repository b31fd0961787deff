//! Llama: RMS norms, rotary positions, grouped heads and a gated feed-forward network.
//!
//! Qwen2 is the same with biases on q, k and v, and Qwen3 with a norm on each head of q and k.

use super::{Config, Weights};
use crate::graph::{Graph, Heads, Lookup, Value};
use anyhow::Result;

pub(super) fn build(g: &mut Graph, w: &Weights, c: &Config) -> Result<Value> {
    let w = w.within("model");
    let embedding = w.weight(g, "embed_tokens")?;
    let mut x = g.embed(embedding, Lookup::Token);
    for (index, layer) in c.layers.iter().enumerate() {
        g.set_layer(Some(index));
        x = block(g, &w.within(&format!("layers.{index}")), c, layer.heads, x)?;
    }
    g.set_layer(None);
    let x = g.select_rows(x);
    let x = w.rms_norm(g, "norm", x)?;
    let head = w.head(g, embedding);
    Ok(g.linear(x, head, None))
}

/// `x` and the result are `[rows, width]`.
fn block(g: &mut Graph, w: &Weights, c: &Config, heads: Heads, x: Value) -> Result<Value> {
    let rope = c.rope(heads.size)?;
    let h = w.rms_norm(g, "input_layernorm", x)?;
    let q = w.linear(g, "self_attn.q_proj", h)?; // [rows, heads.query * heads.size]
    let k = w.linear(g, "self_attn.k_proj", h)?; // [rows, heads.kv * heads.size]
    let v = w.linear(g, "self_attn.v_proj", h)?;
    let (q, k) = match w.has("self_attn.q_norm") {
        true => (w.rms_norm(g, "self_attn.q_norm", q)?, w.rms_norm(g, "self_attn.k_norm", k)?),
        false => (q, k),
    };
    let (q, k) = (g.rope(q, &rope), g.rope(k, &rope));
    let mixed = g.attention(q, k, v, heads);
    let update = w.linear(g, "self_attn.o_proj", mixed)?;
    let x = g.add(x, update);

    let h = w.rms_norm(g, "post_attention_layernorm", x)?;
    let gate = w.linear(g, "mlp.gate_proj", h)?; // [rows, ffn]
    let up = w.linear(g, "mlp.up_proj", h)?;
    let gated = g.gated_silu(gate, up);
    let update = w.linear(g, "mlp.down_proj", gated)?;
    Ok(g.add(x, update))
}
