//! The graph that a family builds, with the weights that it asks for by their modules' names.

use super::{Family, HEAD, Param, Role, Rotary, Sizes};
use crate::{
    graph::{Activation, Graph, Heads, Lookup, Op, Pairing, RopeSpec, Value, Weight},
    tensor::Tensor,
};
use anyhow::Result;
use std::{
    collections::BTreeMap,
    ops::{Deref, DerefMut},
};

/// A [`Graph`] whose ops declare their own weights. An op with no weights, such as `add`, is the graph's own method.
///
/// Inside [`Self::layers`], a module's name is relative to its layer.
pub struct Module {
    pub sizes: Sizes,
    /// The tensors that have been asked for.
    pub layout: Vec<Param>,
    /// The tensors that a file may hold besides.
    pub unused: Vec<Param>,
    /// Whether the tensors that [GGUF reorders](Self::gguf_order) are in its order, and not in Hugging Face's.
    pub is_in_gguf_order: bool,
    /// Until [`Self::into_graph`], its weights are placeholders that take no memory.
    graph: Graph,
    pub(super) family: Family,
    pairing: Pairing,
    /// What the names of the next tensors start with.
    pub(super) scope: String,
    pub(super) layer: Option<usize>,
    embedding: Option<Weight>,
}

impl Module {
    pub(super) fn new(family: Family, sizes: Sizes, pairing: Pairing, is_in_gguf_order: bool) -> Self {
        let (layout, unused, graph, layer, embedding) = Default::default();
        Self { sizes, layout, unused, is_in_gguf_order, graph, family, pairing, scope: family.prefix.into(), layer, embedding }
    }

    pub fn embed_tokens(&mut self, module: &str) -> Value {
        let table = self.parameter(module, Role::Table, self.sizes.vocab, self.sizes.width);
        self.embedding = Some(table);
        self.graph.embed(table, Lookup::Token)
    }

    /// A further embedding of the tokens, which no head is tied to.
    pub fn embed_extra(&mut self, module: &str, width: usize) -> Value {
        let table = self.parameter(module, Role::Table, self.sizes.vocab, width);
        self.graph.embed(table, Lookup::Token)
    }

    pub fn embed_positions(&mut self, module: &str) -> Value {
        let table = self.parameter(module, Role::Table, self.sizes.context, self.sizes.width);
        self.graph.embed(table, Lookup::Position)
    }

    pub fn embed_token_types(&mut self, module: &str, count: usize) -> Value {
        let table = self.parameter(module, Role::Table, count, self.sizes.width);
        self.graph.embed(table, Lookup::TokenType)
    }

    /// Passes `x` through `block` for each of `count` layers, which are called `module.0`, `module.1` and so on.
    pub fn layers(
        &mut self,
        module: &str,
        count: usize,
        mut x: Value,
        mut block: impl FnMut(&mut Self, usize, Value) -> Value,
    ) -> Value {
        for index in 0..count {
            let (first_node, first_param) = (self.graph.nodes().len(), self.layout.len());
            self.enter(format!("{}{module}.{index}.", self.family.prefix), Some(index));
            x = block(self, index, x);
            let head_size = self.heads(first_node).next().map(|heads| heads.size);
            self.layout[first_param..].iter_mut().for_each(|param| param.head_size = head_size);
        }
        self.enter(self.family.prefix.into(), None);
        x
    }

    /// A linear layer with `width` outputs and no bias.
    pub fn linear(&mut self, module: &str, x: Value, width: usize) -> Value {
        self.fused_linear(module, x, [width], false)[0]
    }

    pub fn linear_with_bias(&mut self, module: &str, x: Value, width: usize) -> Value {
        self.fused_linear(module, x, [width], true)[0]
    }

    /// Linear layers that are stored as one, with outputs of these widths.
    pub fn fused_linear<const N: usize>(&mut self, module: &str, x: Value, widths: [usize; N], bias: bool) -> [Value; N] {
        let (rows, cols) = (widths.iter().sum(), self.graph[x].width);
        let matrix = self.declare(module, Role::Matrix, rows, cols);
        let bias = bias.then(|| self.declare(module, Role::Bias, 1, rows));
        widths.map(|width| {
            let matrix = self.placeholder(&matrix, width, cols);
            let bias = bias.as_ref().map(|bias| self.placeholder(bias, 1, width));
            self.graph.linear(x, matrix, bias)
        })
    }

    /// `down_proj(activation(gate_proj(x)) · up_proj(x))` under `module`, with `ffn` channels inside.
    pub fn gated_mlp(&mut self, module: &str, x: Value, ffn: usize, activation: Activation) -> Value {
        let [gate, up] = ["gate_proj", "up_proj"].map(|name| self.linear(&format!("{module}.{name}"), x, ffn));
        let h = self.graph.gated(gate, up, activation);
        self.linear(&format!("{module}.down_proj"), h, self.sizes.width)
    }

    pub fn rms_norm(&mut self, module: &str, x: Value, eps: f32) -> Value {
        self.head_norm(module, x, self.graph[x].width, eps)
    }

    /// An RMS norm of each head of `size` channels. The heads share one gain.
    pub fn head_norm(&mut self, module: &str, x: Value, size: usize, eps: f32) -> Value {
        let gain = self.gain(module, size);
        self.graph.rms_norm(x, gain, eps)
    }

    /// As [`Self::head_norm`], with a gain of `1 + w`. A `size` as wide as `x` norms whole rows.
    pub fn offset_norm(&mut self, module: &str, x: Value, size: usize, eps: f32) -> Value {
        let gain = self.offset_gain(module, size);
        self.graph.rms_norm_with_offset(x, gain, 1.0, eps)
    }

    pub fn layer_norm(&mut self, module: &str, x: Value, eps: f32) -> Value {
        let [gain, bias] = [Role::Gain, Role::Bias].map(|role| self.parameter(module, role, 1, self.graph[x].width));
        self.graph.layer_norm(x, gain, bias, eps)
    }

    /// Rotates `q` and `k` by their positions.
    pub fn rope(&mut self, q: Value, k: Value, rotary: &Rotary) -> (Value, Value) {
        let of_keys = RopeSpec { temperature: None, ..rotary.for_queries(self.pairing) };
        (self.rope_query(q, rotary), self.graph.rope_with(k, of_keys))
    }

    /// For a layer that takes its keys from another.
    pub fn rope_query(&mut self, q: Value, rotary: &Rotary) -> Value {
        self.graph.rope_with(q, rotary.for_queries(self.pairing))
    }

    /// Ends the model with its logits. The matrix is the embedding if the two are tied.
    pub fn lm_head(&mut self, x: Value) {
        let (tied, Sizes { vocab, width, .. }) = (self.embedding.filter(|_| self.sizes.tied), self.sizes);
        self.scope.clear();
        let matrix = tied.unwrap_or_else(|| self.parameter(HEAD.trim_end_matches(".weight"), Role::Matrix, vocab, width));
        self.graph.linear(x, matrix, None);
    }

    /// The number of layers.
    pub fn layer_count(&self) -> usize {
        self.layout.iter().filter_map(|param| param.layer).max().map_or(0, |last| last + 1)
    }

    /// The graph with `tensors` as its weights. They must be those of the layout.
    pub fn into_graph(self, tensors: &BTreeMap<String, Tensor>) -> Result<Graph> {
        // The parts of a fused tensor share its name, and follow each other in it.
        let (mut graph, mut taken) = (self.graph.clone(), BTreeMap::<&str, usize>::new());
        for (weight, placeholder) in (0..).map(Weight).zip(self.graph.weights()) {
            let (stored, rows, cols) = (&tensors[&placeholder.name], placeholder.tensor.rows(), placeholder.tensor.cols());
            let mut take = |count| {
                let end = taken.entry(&placeholder.name).or_default();
                *end += count;
                *end - count..*end
            };
            let part = match (stored.rows() == rows, stored.cols() == cols) {
                (true, true) => stored.clone(),
                (_, false) => Tensor::from_f32(cols, &stored.to_f32()[take(cols)])?,
                (false, true) => stored.part(take(rows)),
            };
            graph.set_weight(weight, part);
        }
        Ok(graph)
    }

    /// The heads of each attention op from this node on.
    fn heads(&self, first_node: usize) -> impl Iterator<Item = Heads> {
        self.graph.nodes()[first_node..]
            .iter()
            .filter_map(|node| if let Op::Attention { spec, .. } = node.op { Some(spec.heads) } else { None })
    }

    fn enter(&mut self, scope: String, layer: Option<usize>) {
        (self.scope, self.layer) = (scope, layer);
        self.graph.set_layer(layer);
    }
}

impl Deref for Module {
    type Target = Graph;

    fn deref(&self) -> &Graph {
        &self.graph
    }
}

impl DerefMut for Module {
    fn deref_mut(&mut self) -> &mut Graph {
        &mut self.graph
    }
}
