//! How each trained weight is updated, and when its gradient is complete.

use super::{Graph, Op, Recurrent, State, Value, Weight};
use anyhow::{Result, ensure};
use std::collections::BTreeSet;

/// How [`super::Pass::Update`] changes a trained weight.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Method {
    /// AdamW with no weight decay, for gains and biases.
    Adam,
    /// AdamW with weight decay, for matrices and embeddings.
    AdamW,
    /// See [`Muon`].
    Muon,
}

impl Method {
    /// The tensors of a weight that is trained by this method.
    pub fn states(self) -> &'static [State] {
        if self == Self::Muon { &[State::Weights, State::Gradient, State::Mean] } else { &State::ALL }
    }

    pub(crate) fn check_has(self, state: State) -> Result<()> {
        ensure!(self.states().contains(&state), "a weight that {self:?} trains has no {state:?}");
        Ok(())
    }
}

/// The Muon optimizer: it updates a hidden matrix along its momentum, orthogonalized by Newton-Schulz iterations.
///
/// With the [`super::UpdateSettings`]: `m ← β₁m + (1−β₁)g` and `X = β₁m + (1−β₁)g`, divided by its norm. Then,
/// [`Self::STEPS`] times, `X ← aX + (bA + cA²)X` where `A = XXᵀ`. Last, `w ← w − lr·(scale·X + decay·w)`.
pub struct Muon;

impl Muon {
    /// Newton-Schulz's a, b and c. They raise small singular values fast, and leave all between about 0.7 and 1.2.
    pub const QUINTIC: [f32; 3] = [3.4445, -4.775, 2.0315];
    /// Newton-Schulz iterations in one update.
    pub const STEPS: usize = 5;
    /// The lower bound of the norm that X is divided by.
    pub const EPS: f32 = 1e-7;

    /// Gives the update a root mean square near 0.2, as AdamW's has, so that one learning rate serves both.
    pub fn scale(rows: usize, cols: usize) -> f32 {
        0.2 * (rows.max(cols) as f32).sqrt()
    }
}

/// A gradient bucket: trained weights whose gradients are complete together, such as those of one layer.
#[derive(Clone, Debug)]
pub struct GradientGroup {
    /// The weights, in the order that their gradients are sent.
    pub weights: Vec<Weight>,
    /// The last op that adds to any of their gradients.
    pub last: Value,
    /// The number of values in all the weights together.
    pub values: usize,
}

impl Graph {
    /// Chooses [`Muon`] for the hidden matrices: those of linear ops, except the head, the embeddings and stacked experts.
    pub(crate) fn use_muon(&mut self) {
        self.muon = true;
    }

    /// How a weight is updated, in a graph from [`Self::differentiate`].
    pub(crate) fn method(&self, weight: Weight) -> Method {
        let is_other = |op: &Op| match *op {
            Op::Embed { table, .. } | Op::CrossEntropy { head: table, .. } => table == weight,
            Op::Experts(op) => op.matrix() == Some(weight),
            Op::Recurrent(Recurrent::Conv { conv, .. }) => conv.weight == weight,
            _ => false,
        };
        match self.decays(weight) {
            false => Method::Adam,
            true if self.muon && !self.nodes.iter().any(|node| is_other(&node.op)) => Method::Muon,
            true => Method::AdamW,
        }
    }

    /// The gradient groups, in the order that the backward pass completes them. Only `last` depends on [`super::Recompute`].
    pub(crate) fn gradient_groups(&self) -> Vec<GradientGroup> {
        let mut seen = BTreeSet::new();
        let mut ends = Vec::from_iter(self.values().rev().filter_map(|(value, node)| match node.op {
            Op::Accumulate { weight, .. } | Op::CrossEntropy { head: weight, .. } => {
                (self.trained.contains(&weight) && seen.insert(weight)).then_some((weight, value))
            }
            _ => None,
        }));
        ends.reverse();
        let groups = ends.chunk_by(|a, b| self[a.1].layer == self[b.1].layer).map(|ends| GradientGroup {
            weights: ends.iter().map(|&(weight, _)| weight).collect(),
            last: ends[ends.len() - 1].1,
            values: ends.iter().map(|&(weight, _)| self[weight].rows() * self[weight].cols()).sum(),
        });
        groups.collect()
    }
}
