//! OpenELM: Llama's block with fused projections and a norm on each head of q and k. Every layer has its own sizes.

use super::{Config, Layer, Weights};
use crate::graph::{Graph, Lookup, Value};
use anyhow::Result;

pub(super) fn build(g: &mut Graph, w: &Weights, c: &Config) -> Result<Value> {
    let w = w.within("transformer");
    let embedding = w.weight(g, "token_embeddings")?;
    let mut x = g.embed(embedding, Lookup::Token);
    for (index, &layer) in c.layers.iter().enumerate() {
        g.set_layer(Some(index));
        x = block(g, &w.within(&format!("layers.{index}")), c, layer, x)?;
    }
    g.set_layer(None);
    let x = g.select_rows(x);
    let x = w.rms_norm(g, "norm", x)?;
    let head = w.head(g, embedding);
    Ok(g.linear(x, head, None))
}

/// `x` and the result are `[rows, width]`.
fn block(g: &mut Graph, w: &Weights, c: &Config, Layer { heads, ffn }: Layer, x: Value) -> Result<Value> {
    let rope = c.rope(heads.size)?;
    let h = w.rms_norm(g, "attn_norm", x)?;
    let [q, k, v] = w.fused_linear(g, "attn.qkv_proj", h, [heads.query, heads.kv, heads.kv].map(|count| count * heads.size))?;
    let (q, k) = (w.rms_norm(g, "attn.q_norm", q)?, w.rms_norm(g, "attn.k_norm", k)?);
    let (q, k) = (g.rope(q, &rope), g.rope(k, &rope));
    let mixed = g.attention(q, k, v, heads);
    let update = w.linear(g, "attn.out_proj", mixed)?;
    let x = g.add(x, update);

    let h = w.rms_norm(g, "ffn_norm", x)?;
    let [gate, up] = w.fused_linear(g, "ffn.proj_1", h, [ffn; 2])?;
    let gated = g.gated_silu(gate, up);
    let update = w.linear(g, "ffn.proj_2", gated)?;
    Ok(g.add(x, update))
}
