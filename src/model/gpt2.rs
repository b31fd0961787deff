//! GPT-2: learned positions, layer norms, GELU, and a bias on every linear but the head.

use super::{Config, Weights};
use crate::graph::{Graph, Heads, Lookup, Value};
use anyhow::Result;

pub(super) fn build(g: &mut Graph, w: &Weights, c: &Config) -> Result<Value> {
    let w = w.within("transformer");
    let (wte, wpe) = (w.weight(g, "wte")?, w.weight(g, "wpe")?);
    let (token, position) = (g.embed(wte, Lookup::Token), g.embed(wpe, Lookup::Position));
    let mut x = g.add(token, position);
    for (index, layer) in c.layers.iter().enumerate() {
        g.set_layer(Some(index));
        x = block(g, &w.within(&format!("h.{index}")), c, layer.heads, x)?;
    }
    g.set_layer(None);
    let x = g.select_rows(x);
    let x = w.layer_norm(g, "ln_f", x)?;
    let head = w.head(g, wte);
    Ok(g.linear(x, head, None))
}

/// `x` and the result are `[rows, width]`.
fn block(g: &mut Graph, w: &Weights, c: &Config, heads: Heads, x: Value) -> Result<Value> {
    let h = w.layer_norm(g, "ln_1", x)?;
    let [q, k, v] = w.fused_linear(g, "attn.c_attn", h, [c.width; 3])?;
    let mixed = g.attention(q, k, v, heads);
    let update = w.linear(g, "attn.c_proj", mixed)?;
    let x = g.add(x, update);

    let h = w.layer_norm(g, "ln_2", x)?;
    let up = w.linear(g, "mlp.c_fc", h)?; // [rows, ffn]
    let up = g.gelu(up);
    let update = w.linear(g, "mlp.c_proj", up)?;
    Ok(g.add(x, update))
}
