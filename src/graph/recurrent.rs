//! The ops that carry a state of fixed size along a sequence: the causal convolution and the gated delta rule.

use super::{Graph, Op, Rows, Term, Value, Weight, autodiff::Backward};

/// What an [`Op::Recurrent`] computes. In training, each sequence starts from a state of zeros.
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "each variant's formula names its fields")]
#[non_exhaustive]
pub enum Recurrent {
    /// See [`Conv`].
    Conv { x: Value, conv: Conv },
    /// See [`DeltaRule`]. The `inputs` are `qkv`, `b` and `a`.
    DeltaRule { inputs: [Value; 3], rule: DeltaRule },

    /// The gradient for a convolution's sums.
    ConvSumGrad { dy: Value, x: Value, conv: Conv },
    /// The gradient for its `x`, from that for its sums.
    ConvGrad { dy: Value, dsum: Value, x: Value, conv: Conv },
    /// Each value head's gradients, side by side: for q, k, v, b, a and `a_log`.
    DeltaRuleGrads { dy: Value, inputs: [Value; 3], rule: DeltaRule },
    /// One of those `grads`. Those of q and k are summed over the value heads that read them.
    DeltaRuleGrad { of: DeltaInput, grads: Value, heads: DeltaHeads },
}

/// A depthwise causal convolution: `sum[t, c] = Σⱼ weight[c, j] · input[t − taps + 1 + j, c]`. Its state is the latest inputs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Conv {
    /// `[channels, taps]`, as one row.
    pub weight: Weight,
    /// Channels of the result.
    pub channels: usize,
    /// The kernel size, which is at least 2.
    pub taps: usize,
    /// What comes before and after the sum.
    pub kind: ConvKind,
}

/// How a [`Conv`] gets its input from `x`, and its result from its sums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ConvKind {
    /// `silu(conv(x))`, as in Mamba and in delta nets.
    Silu,
    /// `c · conv(b · u)`, where `x` is b, c and u side by side, as in LFM2.
    Gated,
}

impl ConvKind {
    /// The channels of `x` for each channel of the result.
    pub fn parts(self) -> usize {
        if self == Self::Gated { 3 } else { 1 }
    }
}

/// The gated delta rule. Each value head has a state `S` of `[key_size, value_size]`, and for each token:
///
/// ```text
/// q ← q / √(Σq² + ε) / √key_size      k ← k / √(Σk² + ε)
/// β = sigmoid(b)                      α = exp(−exp(a_log) · softplus(a + dt_bias))
/// S ← αS                              S ← S + k uᵀ, where u = β(v − Sᵀk)
/// y = Sᵀq
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaRule {
    /// The shape of q, k and v.
    pub heads: DeltaHeads,
    /// One row, with an entry for each value head.
    pub a_log: Weight,
    /// Likewise.
    pub dt_bias: Weight,
}

impl DeltaRule {
    /// The ε of the formula.
    pub const EPS: f32 = 1e-6;
}

/// The heads of a [`DeltaRule`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct DeltaHeads {
    /// Heads of q and of k.
    pub key: usize,
    /// Heads of v and of the result, a multiple of `key`.
    pub value: usize,
    /// Channels in a head of q or k.
    pub key_size: usize,
    /// Channels in a head of v.
    pub value_size: usize,
    /// Whether value head j reads key head `j % key`, as in GGUF, and not `j / (value / key)`.
    pub tiled: bool,
}

impl DeltaHeads {
    /// The channels of q, k and v together.
    pub fn qkv_width(self) -> usize {
        2 * self.key * self.key_size + self.value * self.value_size
    }

    /// Where the q, k and v of a value head start in a row of `qkv`.
    pub(crate) fn starts(self, head: usize) -> [usize; 3] {
        let key = if self.tiled { head % self.key } else { head / (self.value / self.key) };
        let keys = self.key * self.key_size;
        [key * self.key_size, keys + key * self.key_size, 2 * keys + head * self.value_size]
    }

    /// Where a gradient starts among a head's in [`Recurrent::DeltaRuleGrads`].
    pub(crate) fn grad_start(self, of: DeltaInput) -> usize {
        if of == DeltaInput::Qkv { 0 } else { 2 * self.key_size + self.value_size + of as usize - 1 }
    }

    /// The channels of one head in [`Recurrent::DeltaRuleGrads`].
    pub(crate) fn grads_size(self) -> usize {
        self.grad_start(DeltaInput::ALog) + 1
    }
}

/// What a [`DeltaRule`] has a gradient for. That for `dt_bias` is the sum of `a`'s over the rows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[expect(missing_docs, reason = "the rule's formula names them")]
pub enum DeltaInput {
    Qkv,
    B,
    A,
    ALog,
}

impl Recurrent {
    pub(super) fn name(&self) -> &'static str {
        match self {
            Self::Conv { .. } => "conv",
            Self::DeltaRule { .. } => "delta_rule",
            Self::ConvSumGrad { .. } => "conv_sum_grad",
            Self::ConvGrad { .. } => "conv_grad",
            Self::DeltaRuleGrads { .. } => "delta_rule_grads",
            Self::DeltaRuleGrad { .. } => "delta_rule_grad",
        }
    }

    pub(crate) fn weights(&self) -> Vec<Weight> {
        match *self {
            Self::Conv { conv, .. } | Self::ConvSumGrad { conv, .. } | Self::ConvGrad { conv, .. } => vec![conv.weight],
            Self::DeltaRule { rule, .. } | Self::DeltaRuleGrads { rule, .. } => vec![rule.a_log, rule.dt_bias],
            Self::DeltaRuleGrad { .. } => Vec::new(),
        }
    }

    pub(super) fn inputs_mut(&mut self) -> Vec<&mut Value> {
        match self {
            Self::Conv { x, .. } | Self::DeltaRuleGrad { grads: x, .. } => vec![x],
            Self::DeltaRule { inputs, .. } => inputs.iter_mut().collect(),
            Self::ConvSumGrad { dy, x, .. } => vec![dy, x],
            Self::ConvGrad { dy, dsum, x, .. } => vec![dy, dsum, x],
            Self::DeltaRuleGrads { dy, inputs: [qkv, b, a], .. } => vec![dy, qkv, b, a],
        }
    }
}

impl Graph {
    /// A [`Conv`] of `x`. `weight` is one row, with the taps of each channel side by side.
    pub fn causal_conv(&mut self, x: Value, weight: Weight, kind: ConvKind) -> Value {
        let channels = self[x].width / kind.parts();
        assert_eq!((self[x].rows, self[x].width), (Rows::Tokens, channels * kind.parts()), "the input of a convolution");
        let taps = (self[weight].cols() / channels).max(2);
        self.check_vectors([weight], channels * taps);
        self.push(Op::Recurrent(Recurrent::Conv { x, conv: Conv { weight, channels, taps, kind } }), channels, Rows::Tokens)
    }

    /// A [`DeltaRule`]. `qkv` is q, k and v side by side, and `b` and `a` have a channel for each value head.
    pub fn delta_rule(&mut self, qkv: Value, b: Value, a: Value, rule: DeltaRule) -> Value {
        let heads = rule.heads;
        assert!(heads.value.is_multiple_of(heads.key) && heads.key_size * heads.value_size > 0, "{heads:?} do not form groups");
        for (x, width) in [(qkv, heads.qkv_width()), (b, heads.value), (a, heads.value)] {
            assert_eq!((self[x].rows, self[x].width), (Rows::Tokens, width), "an input of the delta rule");
        }
        self.check_vectors([rule.a_log, rule.dt_bias], heads.value);
        self.push(Op::Recurrent(Recurrent::DeltaRule { inputs: [qkv, b, a], rule }), heads.value * heads.value_size, Rows::Tokens)
    }
}

impl Backward {
    pub(super) fn conv(&mut self, dy: Value, x: Value, conv: Conv) {
        let saved = self.saved(x);
        let dsum = self.recurrent(Recurrent::ConvSumGrad { dy, x: saved, conv }, conv.channels);
        self.accumulate(Some(conv.weight), |_| Term::Taps { dsum, x: saved, conv });
        self.flow(x, |_| Op::Recurrent(Recurrent::ConvGrad { dy, dsum, x: saved, conv }));
    }

    pub(super) fn delta_rule(&mut self, dy: Value, [qkv, b, a]: [Value; 3], rule: DeltaRule) {
        let (heads, inputs) = (rule.heads, [qkv, b, a].map(|x| self.saved(x)));
        let grads = self.recurrent(Recurrent::DeltaRuleGrads { dy, inputs, rule }, heads.value * heads.grads_size());
        for (weight, of) in [(rule.a_log, DeltaInput::ALog), (rule.dt_bias, DeltaInput::A)] {
            let grad = Recurrent::DeltaRuleGrad { of, grads, heads };
            self.accumulate(Some(weight), |pass| Term::Sum { dy: pass.recurrent(grad, heads.value) });
        }
        for (x, of) in [(qkv, DeltaInput::Qkv), (b, DeltaInput::B), (a, DeltaInput::A)] {
            self.flow(x, |_| Op::Recurrent(Recurrent::DeltaRuleGrad { of, grads, heads }));
        }
    }

    fn recurrent(&mut self, op: Recurrent, width: usize) -> Value {
        self.graph.append(Op::Recurrent(op), width, self.layer)
    }
}
