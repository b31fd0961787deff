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
        // For each changed matrix: `scale·A·x`, and the rows of B that its parts have taken.
        let mut begun = HashMap::<&str, (Value, usize)>::new();
        let mut renamed: Vec<Value> = Vec::new();
        for node in &self.nodes {
            graph.layer = node.layer;
            let op = node.op.with_inputs(|input| renamed[input.0]);
            let mut y = graph.push(op.clone(), node.width, node.rows);
            if let Op::Linear { x, weight, .. } = op
                && let Some((name, LowRank { a, b })) = changes.get_key_value(&self.weights[weight.0].name)
            {
                let [a_name, b_name] = LowRank::names(name);
                let (thin, taken) = begun.entry(name).or_insert_with(|| {
                    let thin = graph.factor(x, a_name, a.clone());
                    (graph.elementwise(Op::Scale { x: thin, factor: scale }), 0)
                });
                let change = graph.factor(*thin, b_name, b.slice(*taken..*taken + node.width));
                *taken += node.width;
                y = graph.add(y, change);
            }
            renamed.push(y);
        }
        graph
    }

    /// The weights that training changes: those from [`Self::with_low_rank`] if there are any, else all.
    pub fn trainable(&self) -> BTreeSet<Weight> {
        if self.factors.is_empty() { self.all_weights() } else { self.factors.clone() }
    }

    fn factor(&mut self, x: Value, name: String, tensor: Tensor) -> Value {
        let weight = self.weight(name, tensor);
        self.factors.insert(weight);
        self.linear(x, weight, None)
    }
}
