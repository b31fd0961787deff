//! Small models with seeded weights that reach the kernels of the recurrent ops.

use super::probe::{VOCAB, rms_norm};
use crate::{
    graph::{ConvKind, DeltaHeads, DeltaRule, Graph, Lookup, Value, Weight},
    tensor::Tensor,
};

fn random(g: &mut Graph, rows: usize, cols: usize) -> Weight {
    g.weight("random", Tensor::random(rows, cols, -1.0..1.0, g.weights().len() as u64))
}

fn embed(g: &mut Graph, width: usize) -> Value {
    let table = random(g, VOCAB, width);
    g.embed(table, Lookup::Token)
}

fn with_head(mut g: Graph, x: Value) -> Graph {
    let x = g.select_rows(x);
    let (x, width) = (rms_norm(&mut g, x), g[x].width);
    let head = g.weight("head", Tensor::random(VOCAB, width, -0.1..0.1, 0));
    g.linear(x, head, None);
    g
}

/// Adds a convolution with seeded taps.
pub(crate) fn add_conv(g: &mut Graph, x: Value, taps: usize, kind: ConvKind) -> Value {
    let weight = random(g, 1, g[x].width / kind.parts() * taps);
    g.causal_conv(x, weight, kind)
}

/// Adds a delta rule whose heads have memories from hundreds of tokens to less than one.
pub(crate) fn add_delta_rule(g: &mut Graph, [qkv, b, a]: [Value; 3], heads: DeltaHeads) -> Value {
    let rates = Vec::from_iter((0..heads.value).map(|head| [-5.0, -1.0, 4.0, 0.5][head % 4]));
    let a_log = g.weight("a_log", Tensor::from_f32(heads.value, &rates).expect("the rates are one row"));
    let dt_bias = random(g, 1, heads.value);
    g.delta_rule(qkv, b, a, DeltaRule { heads, a_log, dt_bias })
}

pub(super) fn conv(taps: usize, kind: ConvKind) -> Graph {
    let mut g = Graph::default();
    let x = embed(&mut g, 160 * kind.parts());
    let y = add_conv(&mut g, x, taps, kind);
    with_head(g, y)
}

/// With the norm and the gate that a GPU fuses it with.
pub(super) fn delta_rule(heads: DeltaHeads) -> Graph {
    let mut g = Graph::default();
    g.set_layer(Some(0));
    let [qkv, b, a, z] =
        [heads.qkv_width(), heads.value, heads.value, heads.value * heads.value_size].map(|width| embed(&mut g, width));
    let (y, gain) = (add_delta_rule(&mut g, [qkv, b, a], heads), random(&mut g, 1, heads.value_size));
    let y = g.rms_norm(y, gain, 1e-3);
    let y = g.gated_silu(z, y);
    g.set_layer(None);
    with_head(g, y)
}
