//! LoRA as a rewrite of the graph, so that every family has it.

use super::{Graph, Op, Value, Weight};
use crate::tensor::Tensor;
use std::collections::{BTreeMap, BTreeSet, HashMap};

/// A change to a matrix of `[out, in]`, as the product of two thin ones.
#[derive(Clone, Debug)]
pub struct LowRank {
    /// `[rank, in]`
    pub a: Tensor,
    /// `[out, rank]`
    pub b: Tensor,
}

/// Where a graph applies a [`LowRank`]: `sum = product + b · (scale · a · x)`.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Branch {
    pub a: Weight,
    pub b: Weight,
    pub scale: f32,
    /// The branch's own ops lie between these two.
    pub product: Value,
    pub sum: Value,
}

impl LowRank {
    /// What `a` and `b` are called, for the matrix of this name.
    pub fn names(matrix: &str) -> [String; 2] {
        ["A", "B"].map(|factor| format!("{}.lora_{factor}.weight", matrix.strip_suffix(".weight").unwrap_or(matrix)))
    }
}

impl Graph {
    /// Turns `W·x` into `W·x + B·(scale·A·x)` for each matrix that `changes` names.
    ///
    /// The parts of a fused matrix share its A, and each has its own rows of B.
    pub fn with_low_rank(&self, changes: &BTreeMap<String, LowRank>, scale: f32) -> Self {
        let mut graph = Self { weights: self.weights.clone(), ..Self::default() };
        // For each changed matrix: A, `scale·A·x`, and the rows of B that its parts have taken.
        let mut begun = HashMap::<&str, (Weight, Value, usize)>::new();
        let mut renamed: Vec<Value> = Vec::new();
        for node in &self.nodes {
            graph.layer = node.layer;
            let op = node.op.with_inputs(|input| renamed[input.0]);
            let product = graph.push(op.clone(), node.width, node.rows);
            let mut y = product;
            if let Op::Linear { x, weight, .. } = op
                && let Some((name, change)) = changes.get_key_value(&self.weights[weight.0].name)
            {
                let [a_name, b_name] = LowRank::names(name);
                let (a, thin, taken) = begun.entry(name).or_insert_with(|| {
                    let a = graph.weight(a_name, change.a.clone());
                    let thin = graph.linear(x, a, None);
                    (a, graph.elementwise(Op::Scale { x: thin, factor: scale }), 0)
                });
                let b = graph.weight(b_name, change.b.slice(*taken..*taken + node.width));
                *taken += node.width;
                let wide = graph.linear(*thin, b, None);
                y = graph.add(product, wide);
                graph.branches.insert(weight, Branch { a: *a, b, scale, product, sum: y });
            }
            renamed.push(y);
        }
        graph
    }

    /// The weights that training changes: those from [`Self::with_low_rank`] if there are any, else all.
    pub fn trainable(&self) -> BTreeSet<Weight> {
        if self.branches.is_empty() {
            return self.all_weights();
        }
        self.branches.values().flat_map(|branch| [branch.a, branch.b]).collect()
    }

    /// Takes out the branch of each changed matrix, for a back end that applies them in its own way.
    ///
    /// Values keep their numbers: each sum becomes the plain product, and the ops before it stay, unread.
    pub(crate) fn cut_branches(&mut self) -> BTreeMap<Weight, Branch> {
        for Branch { product, sum, .. } in self.branches.values() {
            self.nodes[sum.0].op = self.nodes[product.0].op.clone();
        }
        std::mem::take(&mut self.branches)
    }
}
