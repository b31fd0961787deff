//! Gives a graph's linear ops their LoRA, so that every family has it.

use super::{Graph, Lora, Op, Weight};
use crate::tensor::{DType, Tensor};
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
    pub(crate) fn with_low_rank(&self, changes: &BTreeMap<String, LowRank>, scale: f32) -> Self {
        let mut graph = self.clone();
        // For each changed matrix: A, and the rows of B that its parts have taken.
        let mut begun = HashMap::<&str, (Weight, usize)>::new();
        for (value, node) in self.values() {
            let Op::Linear { x, weight, bias, .. } = node.op else { continue };
            let Some((name, change)) = changes.get_key_value(&self.weights[weight.0].name) else { continue };
            let [a_name, b_name] = LowRank::names(name);
            let (a, taken) = begun.entry(name).or_insert_with(|| (graph.weight(a_name, change.a.clone()), 0));
            let b = graph.weight(b_name, change.b.slice(*taken..*taken + node.width));
            *taken += node.width;
            graph.nodes[value.0].op = Op::Linear { x, weight, bias, lora: Some(Lora { a: *a, b, scale }) };
        }
        graph
    }

    /// Gives the changes to some matrices, by name, a scale of their own.
    pub(crate) fn with_scales(mut self, scales: &BTreeMap<String, f32>) -> Self {
        for node in &mut self.nodes {
            if let Op::Linear { weight, lora: Some(lora), .. } = &mut node.op {
                lora.scale = scales.get(&self.weights[weight.0].name).copied().unwrap_or(lora.scale);
            }
        }
        self
    }

    /// Puts these tensors in the place of the weights of their names, to be trained beside the adapter.
    pub(crate) fn unfreeze(&mut self, tensors: &BTreeMap<String, Tensor>) {
        for weight in self.all_weights() {
            if let Some(tensor) = tensors.get(&self.weights[weight.0].name) {
                self.set_weight(weight, tensor.convert(DType::F32));
                self.unfrozen.insert(weight);
            }
        }
    }

    /// The weights that training changes: those from [`Self::with_low_rank`] and [`Self::unfreeze`] if there are any, else all.
    pub(crate) fn trainable(&self) -> BTreeSet<Weight> {
        let loras = self.nodes.iter().filter_map(|node| if let Op::Linear { lora, .. } = node.op { lora } else { None });
        let found: BTreeSet<_> = loras.flat_map(|lora| [lora.a, lora.b]).chain(self.unfrozen.iter().copied()).collect();
        if found.is_empty() { &self.all_weights() - &self.constants() } else { found }
    }
}
