//! The ops. Activations are f32 `[rows, width]`, and a row is a token.

use super::{Activation, ColumnMap, ExpertOp, ExpertTerm, Pooling, RopeSpec};
use std::{num::NonZeroUsize, sync::Arc};

/// The result of an op: its index in [`super::Graph::nodes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub usize);

/// An index in [`super::Graph::weights`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Weight(pub usize);

/// What a node computes. Those from [`Self::CrossEntropy`] on come only from automatic differentiation.
#[derive(Clone, Debug)]
#[expect(missing_docs, reason = "each variant's formula names its fields")]
#[non_exhaustive]
pub enum Op {
    /// Row `by` of `table`.
    Embed { table: Weight, by: Lookup },
    /// `weight · x + bias`, plus `b · (scale · a · x)` with a `lora`.
    Linear { x: Value, weight: Weight, bias: Option<Weight>, lora: Option<Lora> },
    /// Layer norm or RMS norm of each row of `x`.
    Norm { x: Value, norm: Norm },
    /// Turns each head of `x` by its row's position.
    Rope { x: Value, rope: RopeSpec },
    /// Stores each row's `k` and `v` in the cache, then mixes the values at and before the row's position by
    /// `softmax(q·k · scale)`. In training there is no cache, and a row reads its own sequence's earlier rows.
    Attention { q: Value, k: Value, v: Value, spec: AttentionSpec },
    /// `activation(x)`
    Activate { x: Value, activation: Activation },
    /// `activation(gate) · up`
    Gated { gate: Value, up: Value, activation: Activation },
    /// `a + b`
    Add { a: Value, b: Value },
    /// `x · factor`
    Scale { x: Value, factor: f32 },
    /// `x · weight`, where the weight is one row or one value.
    ScaleBy { x: Value, weight: Weight },
    /// A slice of the columns of `x`, a broadcast of them, or the gradient of either.
    Columns { x: Value, map: ColumnMap },
    /// A step of a mixture of experts, or its gradient.
    Experts(ExpertOp),
    /// The rows that the step's picks name, in their order.
    SelectRows { x: Value },
    /// An op with a state for each sequence, or a gradient of one.
    Recurrent(super::Recurrent),
    /// For each pick, the mean of the rows of its sequence that `pooling` names.
    Pool { x: Value, pooling: Pooling },

    /// The head and the loss, `Σ weight · cross_entropy(head · x, target)` over the rows. The result is the loss's
    /// gradient for `x`, and a trained `head` accumulates its own. It takes a slice of rows at a time, so full logits
    /// never exist. A `soft_cap` applies to the logits first.
    CrossEntropy { x: Value, head: Weight, soft_cap: Option<f32> },
    /// `weightᵀ · dy`
    LinearGrad { dy: Value, weight: Weight },
    /// The gradient for the `x` of an [`Op::Norm`].
    NormGrad { dy: Value, x: Value, norm: Norm },
    /// `dy · activation′(x)`
    ActivateGrad { dy: Value, x: Value, activation: Activation },
    /// `dy · activation′(gate) · up`
    GateGrad { dy: Value, gate: Value, up: Value, activation: Activation },
    /// `dy · activation(gate)`, where the activation does not clamp `up`.
    UpGrad { dy: Value, gate: Value, up: Value, activation: Activation },
    /// `a · b` within each head. The result's width is the number of heads.
    HeadDots { a: Value, b: Value },
    /// The gradient for one input of the attention op `y`, which read `qkv`. With `p` its softmax and
    /// `ds = p (dy·v − dots) · scale`: `dq = Σ ds k`, `dk = Σ ds q`, `dv = Σ p dy`.
    AttentionGrad { of: Qkv, dy: Value, dots: Value, qkv: [Value; 3], y: Value, spec: AttentionSpec },
    /// Adds a sum over the rows to a weight's gradient. Its result has no width.
    Accumulate { weight: Weight, term: Term },
}

/// A low-rank change to the matrix of a linear op.
#[derive(Clone, Copy, Debug)]
pub struct Lora {
    /// `[rank, in]`. The parts of a fused matrix share one.
    pub a: Weight,
    /// `[out, rank]`
    pub b: Weight,
    /// What multiplies their product.
    pub scale: f32,
}

/// What attention has a gradient for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Qkv {
    /// `q`, which has [`Heads::query`] heads.
    Query,
    /// `k`, which has [`Heads::kv`] heads.
    Key,
    /// `v`, likewise.
    Value,
    /// The sinks. Each row has a term for each query head, `−p · dots`, where `p` is the sink's probability.
    Sinks,
}

/// What one row adds to a weight's gradient.
#[derive(Clone, Copy, Debug)]
pub enum Term {
    /// `dy xᵀ`, for a linear's matrix.
    Outer { dy: Value, x: Value },
    /// `dy`, for a bias.
    Sum { dy: Value },
    /// `dy` times the normed `x` before its gain, for that gain.
    Gain { dy: Value, x: Value, norm: Norm },
    /// `dy`, for the entry of an embedding that the row read.
    Scatter { dy: Value, by: Lookup },
    /// A term for the weights of the row's expert.
    Experts(ExpertTerm),
    /// `dsum` times the input that each tap read, for a convolution's weight.
    Taps { dsum: Value, x: Value, conv: super::Conv },
}

impl Op {
    /// As `verify` and a CPU's profile print it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::Linear { .. } => "linear",
            Self::Norm { norm: Norm { bias: Some(_), .. }, .. } => "layer_norm",
            Self::Norm { .. } => "rms_norm",
            Self::Rope { .. } => "rope",
            Self::Attention { .. } => "attention",
            Self::Activate { activation, .. } => activation.formula().names[0],
            Self::Gated { activation, .. } => activation.formula().names[1],
            Self::Add { .. } => "add",
            Self::Scale { .. } => "scale",
            Self::ScaleBy { .. } => "scale_by",
            Self::Columns { map, .. } => map.name(),
            Self::Experts(op) => op.name(),
            Self::SelectRows { .. } => "select_rows",
            Self::Recurrent(op) => op.name(),
            Self::Pool { .. } => "pool",
            Self::CrossEntropy { .. } => "cross_entropy",
            Self::LinearGrad { .. } => "linear_grad",
            Self::NormGrad { .. } => "norm_grad",
            Self::ActivateGrad { activation, .. } => activation.formula().names[2],
            Self::GateGrad { .. } => "gate_grad",
            Self::UpGrad { .. } => "up_grad",
            Self::HeadDots { .. } => "head_dots",
            Self::AttentionGrad { .. } => "attention_grad",
            Self::Accumulate { term: Term::Outer { .. }, .. } => "matrix_grad",
            Self::Accumulate { term: Term::Sum { .. }, .. } => "bias_grad",
            Self::Accumulate { term: Term::Gain { .. }, .. } => "gain_grad",
            Self::Accumulate { term: Term::Scatter { .. }, .. } => "embed_grad",
            Self::Accumulate { term: Term::Experts(term), .. } => term.name(),
            Self::Accumulate { term: Term::Taps { .. }, .. } => "taps_grad",
        }
    }

    /// The values that it reads, in the order of its fields.
    pub fn inputs(&self) -> Vec<Value> {
        self.clone().inputs_mut().into_iter().map(|input| *input).collect()
    }

    /// The same op on other inputs.
    pub fn with_inputs(&self, mut replace: impl FnMut(Value) -> Value) -> Self {
        let mut op = self.clone();
        op.inputs_mut().into_iter().for_each(|input| *input = replace(*input));
        op
    }

    /// The weights that it reads.
    pub fn weights(&self) -> Vec<Weight> {
        match *self {
            Self::Embed { table: weight, .. }
            | Self::CrossEntropy { head: weight, .. }
            | Self::LinearGrad { weight, .. }
            | Self::ScaleBy { weight, .. } => {
                vec![weight]
            }
            Self::Linear { weight, bias, lora, .. } => {
                [weight].into_iter().chain(bias).chain(lora.into_iter().flat_map(|lora| [lora.a, lora.b])).collect()
            }
            Self::Norm { norm, .. } | Self::NormGrad { norm, .. } => norm.weights(),
            Self::Experts(op) => op.matrix().into_iter().chain(op.vector()).collect(),
            Self::Attention { spec, .. } | Self::AttentionGrad { spec, .. } => spec.sinks.into_iter().collect(),
            Self::Recurrent(op) => op.weights(),
            _ => Vec::new(),
        }
    }

    fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Embed { .. } => vec![],
            Self::Recurrent(op) => op.inputs_mut(),
            Self::Accumulate { term: Term::Taps { dsum, x, .. }, .. } => vec![dsum, x],
            Self::Linear { x, .. }
            | Self::Norm { x, .. }
            | Self::Rope { x, .. }
            | Self::Activate { x, .. }
            | Self::Scale { x, .. }
            | Self::ScaleBy { x, .. }
            | Self::Columns { x, .. }
            | Self::SelectRows { x }
            | Self::Pool { x, .. }
            | Self::CrossEntropy { x, .. } => vec![x],
            Self::Gated { gate: a, up: b, .. } | Self::Add { a, b } | Self::HeadDots { a, b } => vec![a, b],
            Self::Attention { q, k, v, .. } => vec![q, k, v],
            Self::Experts(op) => op.inputs_mut(),
            Self::Accumulate { term: Term::Experts(term), .. } => term.inputs_mut(),
            Self::LinearGrad { dy, .. } | Self::Accumulate { term: Term::Sum { dy } | Term::Scatter { dy, .. }, .. } => vec![dy],
            Self::NormGrad { dy, x, .. }
            | Self::ActivateGrad { dy, x, .. }
            | Self::Accumulate { term: Term::Outer { dy, x } | Term::Gain { dy, x, .. }, .. } => vec![dy, x],
            Self::GateGrad { dy, gate, up, .. } | Self::UpGrad { dy, gate, up, .. } => vec![dy, gate, up],
            Self::AttentionGrad { dy, dots, qkv: [q, k, v], y, .. } => vec![dy, dots, q, k, v, y],
        }
    }
}

/// What an embedding is indexed by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Lookup {
    /// The row's token id.
    Token,
    /// The row's place in its sequence, from 0.
    Position,
    /// Always the first entry, which is BERT's token type for a single text.
    TokenType,
}

/// With a bias, layer norm: `(x − mean) / √(variance + eps) · (offset + gain) + bias`.
/// Without, RMS norm: `x / √(mean(x²) + eps) · (offset + gain)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    /// The channels that are normed together: a whole row, or each head on its own.
    pub size: usize,
    /// One row of `size`. Having none counts as zeros.
    pub gain: Option<Weight>,
    /// Added to the gain, so that a weight stays as its checkpoint stores it.
    pub offset: f32,
    /// One row. Having one makes it a layer norm.
    pub bias: Option<Weight>,
    /// Added under the square root.
    pub eps: f32,
}

impl Norm {
    /// The gain and then the bias, where it has them.
    pub(crate) fn weights(self) -> Vec<Weight> {
        self.gain.into_iter().chain(self.bias).collect()
    }
}

/// Query head h reads key/value head `h / (query / kv)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    /// Heads of q, a multiple of `kv`.
    pub query: usize,
    /// Heads of k and of v.
    pub kv: usize,
    /// Channels in one head.
    pub size: usize,
}

impl Heads {
    /// Query heads that share one key/value head.
    pub fn group(self) -> usize {
        self.query / self.kv
    }
}

/// The parameters of an [`Op::Attention`].
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct AttentionSpec {
    /// The shape of q, k and v.
    pub heads: Heads,
    /// A row sees only this many positions, its own included, as with `sliding_window` in transformers.
    pub window: Option<NonZeroUsize>,
    /// The factor of `q·k` before the softmax.
    pub scale: f32,
    /// One row, with a score for each query head that joins its softmax and has no value, as in gpt-oss.
    pub sinks: Option<Weight>,
    /// If not, a row sees all of its span, as in an encoder. The span must then be a whole sequence. Only inference has this.
    pub causal: bool,
}

impl AttentionSpec {
    /// Causal, with no window, no sinks, and a scale of 1/√size.
    pub fn new(heads: Heads) -> Self {
        Self { heads, window: None, scale: (heads.size as f32).sqrt().recip(), sinks: None, causal: true }
    }

    /// The most positions that a query sees.
    pub(crate) fn max_keys(self) -> usize {
        self.window.map_or(usize::MAX, NonZeroUsize::get)
    }

    /// The first position that the query at `position` sees.
    pub(crate) fn window_start(self, position: usize) -> usize {
        (position + 1).saturating_sub(self.max_keys())
    }
}

/// Rotary positions: pair i of every head turns by `position · frequencies[i]`,
/// `(u, v) → (u cos − v sin, u sin + v cos)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    /// Radians for each position; one for every two channels of a head.
    pub frequencies: Arc<[f32]>,
    /// It must match the order of the rows of q's and k's matrices.
    pub pairing: Pairing,
}

/// Which two channels of a head form pair i.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Pairing {
    /// 2i and 2i + 1
    Interleaved,
    /// i and i + size / 2
    HalfSplit,
}

impl Rope {
    /// Channels in a head, all of which are turned.
    pub fn head_size(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// `[cos, sin]` of each pair's angle.
    pub fn cos_sin(&self, position: usize) -> impl Iterator<Item = [f32; 2]> {
        self.frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            [cos, sin]
        })
    }
}
