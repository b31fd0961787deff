//! A model as a flat list of ops, and the contract of the back ends that run it.

mod activation;
mod autodiff;
mod backend;
mod cache;
mod elementwise;
mod experts;
mod learner;
mod limits;
mod low_rank;
mod memory;
mod op;
mod pool;
mod pooling;
mod profile;
mod recurrent;
mod rope;
mod step;
mod update;

pub use activation::Activation;
pub(crate) use activation::{Form, Formula};
pub(crate) use autodiff::Recompute;
pub use backend::{Backend, Capacity, Math, Settings, Stats};
pub use cache::CacheType;
pub use elementwise::ColumnMap;
pub(crate) use experts::MAX_EXPERTS;
pub use experts::{ExpertOp, ExpertTerm, Routing};
pub(crate) use learner::{Batch, Learner, Outcome, Pass, Predictor, State, TooLarge, TrainSettings, UpdateSettings};
pub(crate) use limits::Limits;
pub(crate) use low_rank::LowRank;
pub(crate) use memory::Footprint;
pub use op::{AttentionSpec, Heads, Lookup, Norm, Op, Pairing, Rope, Value, Weight};
pub(crate) use op::{Lora, Qkv, Term};
pub use pool::{PAGE, Pool};
pub(crate) use pool::{PerPool, pages_for_window};
pub use pooling::Pooling;
pub(crate) use profile::Peaks;
pub use profile::{Cost, Lane, Timing};
pub use recurrent::{Conv, ConvKind, DeltaHeads, DeltaInput, DeltaRule, Recurrent};
pub use rope::{RopeSpec, Temperature};
pub use step::{Choice, Draw, LogitsProcessor, MAX_TOP, Pick, Rule, Sampling, Span, StateSlots, Step, Token};
pub(crate) use update::{GradientGroup, Method, Muon};

use crate::tensor::{DType, Tensor};
use std::{collections::BTreeSet, ops::Index};

/// Ops in the order that they run. The last one gives the output: logits, or [embeddings](Self::pool).
///
/// # Panics
/// The builder methods do, on shapes that do not agree and on a [`Value`] or [`Weight`] that the graph does not have: a
/// model checks its file's tensors before it adds them. So does [`Self::logits`], on a graph with no ops.
#[derive(Clone, Debug, Default)]
pub struct Graph {
    nodes: Vec<Node>,
    weights: Vec<NamedTensor>,
    trained: BTreeSet<Weight>,
    /// The weights that are trained whole beside an adapter.
    unfrozen: BTreeSet<Weight>,
    muon: bool,
    layer: Option<usize>,
}

/// An op, with the shape of its result.
#[derive(Clone, Debug)]
pub struct Node {
    /// What it computes, and from which earlier values.
    pub op: Op,
    /// Channels in a row of the result.
    pub width: usize,
    /// Which rows of a step the result has.
    pub rows: Rows,
    /// `None` for the embedding and the head.
    pub layer: Option<usize>,
}

/// What a value has one row for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Rows {
    /// Each token of the step.
    Tokens,
    /// Each token whose logits are wanted, after [`Graph::select_rows`].
    Picks,
    /// Each token and each of this many experts that it chose, after [`Graph::route`].
    Routed(usize),
}

/// What a [`Weight`] stands for.
#[derive(Clone, Debug)]
pub struct NamedTensor {
    /// For messages and saves. The parts of a fused tensor share one.
    pub name: String,
    /// Read only when a back end loads the graph.
    pub tensor: Tensor,
}

impl Graph {
    /// In the order that they run. A [`Value`] is an index here.
    pub fn nodes(&self) -> &[Node] {
        &self.nodes
    }

    /// In the order that they were added. A [`Weight`] is an index here.
    pub fn weights(&self) -> &[NamedTensor] {
        &self.weights
    }

    /// What [`Self::differentiate`] takes for full training.
    pub(crate) fn all_weights(&self) -> BTreeSet<Weight> {
        (0..self.weights.len()).map(Weight).collect()
    }

    /// The weights that get gradients. There are none until [`Self::differentiate`].
    pub(crate) fn trained(&self) -> &BTreeSet<Weight> {
        &self.trained
    }

    /// Whether weight decay applies: to matrices and embeddings, and not to gains or biases.
    pub(crate) fn decays(&self, weight: Weight) -> bool {
        self.nodes.iter().any(|node| match node.op {
            Op::Embed { table: matrix, .. } | Op::Linear { weight: matrix, .. } | Op::CrossEntropy { head: matrix, .. } => {
                matrix == weight
            }
            Op::Experts(op) => op.matrix() == Some(weight),
            Op::Recurrent(Recurrent::Conv { conv, .. }) => conv.weight == weight,
            _ => false,
        })
    }

    /// Puts other values, of the same shape, in a weight's place.
    pub fn set_weight(&mut self, weight: Weight, tensor: Tensor) {
        assert_eq!((tensor.rows(), tensor.cols()), (self[weight].rows(), self[weight].cols()), "{}", self.weights[weight.0].name);
        self.weights[weight.0].tensor = tensor;
    }

    /// Each node with its result.
    pub fn values(&self) -> impl DoubleEndedIterator<Item = (Value, &Node)> {
        self.nodes.iter().enumerate().map(|(index, node)| (Value(index), node))
    }

    /// The last op's result. Picks choose from it if it has a row for each.
    pub fn logits(&self) -> Value {
        Value(self.nodes.len().checked_sub(1).expect("the graph has no ops"))
    }

    /// Converts every matrix that multiplies or embeds tokens. Vectors, position tables and routers are small and stay as they are.
    pub fn convert_matrices(&mut self, dtype: DType) {
        let routers = self.routers();
        for node in &self.nodes {
            if let Op::Linear { weight, .. }
            | Op::Embed { table: weight, by: Lookup::Token }
            | Op::Experts(ExpertOp::Linear { weight, .. }) = node.op
                && !routers.contains(&weight)
            {
                let tensor = &mut self.weights[weight.0].tensor;
                *tensor = tensor.convert(dtype);
            }
        }
    }

    /// Adds a tensor for ops to use. Using the result twice ties them.
    pub fn weight(&mut self, name: impl Into<String>, tensor: Tensor) -> Weight {
        self.weights.push(NamedTensor { name: name.into(), tensor });
        Weight(self.weights.len() - 1)
    }

    /// Says which layer the next ops belong to.
    pub fn set_layer(&mut self, layer: Option<usize>) {
        self.layer = layer;
    }

    /// Looks up a row of `table`, which is `[entries, width]`, for each token.
    pub fn embed(&mut self, table: Weight, by: Lookup) -> Value {
        self.push(Op::Embed { table, by }, self[table].cols(), Rows::Tokens)
    }

    /// `weight · x + bias`, with `weight` as `[out, in]` and `bias` as one row.
    pub fn linear(&mut self, x: Value, weight: Weight, bias: Option<Weight>) -> Value {
        let width = self[weight].rows();
        assert!(!matches!(self[x].rows, Rows::Routed(_)), "routed rows go through `expert_linear`");
        assert_eq!(self[weight].cols(), self[x].width, "the input of {}", self.weights[weight.0].name);
        self.check_vectors(bias, width);
        self.push(Op::Linear { x, weight, bias, lora: None }, width, self[x].rows)
    }

    /// Turns each head of `x` by its row's position.
    pub fn rope(&mut self, x: Value, rope: &Rope) -> Value {
        self.rope_with(x, RopeSpec::new(rope.clone()))
    }

    /// Causal and scaled by 1/√size. The result is as wide as `q`.
    ///
    /// With the `k` and `v` of an earlier op, it [shares that op's cache](Self::cache_owner).
    pub fn attention(&mut self, q: Value, k: Value, v: Value, heads: Heads) -> Value {
        self.attention_with(q, k, v, AttentionSpec::new(heads))
    }

    /// [`Self::attention`] with a sliding window, another scale, sinks or no causal mask.
    pub fn attention_with(&mut self, q: Value, k: Value, v: Value, spec: AttentionSpec) -> Value {
        let AttentionSpec { heads, scale, .. } = spec;
        assert!(heads.query.is_multiple_of(heads.kv), "{heads:?} do not form groups");
        assert!(scale.is_finite(), "attention's scale is {scale}");
        assert!(spec.causal || spec.window.is_none(), "only causal attention has a window");
        self.check_vectors(spec.sinks, heads.query);
        for (x, count) in [(q, heads.query), (k, heads.kv), (v, heads.kv)] {
            assert_eq!((self[x].rows, self[x].width), (Rows::Tokens, count.saturating_mul(heads.size)), "an input of attention");
        }
        self.push(Op::Attention { q, k, v, spec }, self[q].width, Rows::Tokens)
    }

    /// Keeps only the rows whose logits are wanted. It comes once, before the head.
    pub fn select_rows(&mut self, x: Value) -> Value {
        assert_eq!(self[x].rows, Rows::Tokens, "rows are selected once");
        self.push(Op::SelectRows { x }, self[x].width, Rows::Picks)
    }

    fn check_vectors(&self, vectors: impl IntoIterator<Item = Weight>, width: usize) {
        for vector in vectors {
            assert_eq!((self[vector].rows(), self[vector].cols()), (1, width), "the shape of {}", self.weights[vector.0].name);
        }
    }

    fn elementwise(&mut self, op: Op) -> Value {
        let shapes: Vec<_> = op.inputs().into_iter().map(|x| (self[x].width, self[x].rows)).collect();
        assert!(shapes.iter().all(|&shape| shape == shapes[0]), "the inputs of {} differ: {shapes:?}", op.name());
        self.push(op, shapes[0].0, shapes[0].1)
    }

    fn push(&mut self, op: Op, width: usize, rows: Rows) -> Value {
        self.nodes.push(Node { op, width, rows, layer: self.layer });
        Value(self.nodes.len() - 1)
    }
}

impl Index<Value> for Graph {
    type Output = Node;

    fn index(&self, value: Value) -> &Node {
        &self.nodes[value.0]
    }
}

impl Index<Weight> for Graph {
    type Output = Tensor;

    fn index(&self, weight: Weight) -> &Tensor {
        &self.weights[weight.0].tensor
    }
}
