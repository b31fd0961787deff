//! The builder methods for norms, element-wise ops, and the ops that move columns.

use super::{Activation, Graph, Norm, Op, Value, Weight};
use std::{collections::BTreeSet, ops::Range};

/// How an [`Op::Columns`] makes each row from the same row of its input, which has another width.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum ColumnMap {
    /// The input's columns from this one on.
    Slice(usize),
    /// Zeros, with the input from this column on.
    Pad(usize),
    /// Each of the input's columns fills a head, as with PyTorch's `repeat_interleave`.
    Repeat,
    /// The sum of each of the input's heads.
    SumHeads,
}

impl ColumnMap {
    /// The map of the gradient.
    pub(super) fn transposed(self) -> Self {
        match self {
            Self::Slice(start) => Self::Pad(start),
            Self::Pad(start) => Self::Slice(start),
            Self::Repeat => Self::SumHeads,
            Self::SumHeads => Self::Repeat,
        }
    }

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Slice(_) => "slice",
            Self::Pad(_) => "pad",
            Self::Repeat => "repeat",
            Self::SumHeads => "sum_heads",
        }
    }
}

impl Graph {
    /// Centres and scales each row. `gain` and `bias` are one row as wide as `x`.
    pub fn layer_norm(&mut self, x: Value, gain: Weight, bias: Weight, eps: f32) -> Value {
        self.normalize(x, Norm { size: self[x].width, gain: Some(gain), offset: 0.0, bias: Some(bias), eps })
    }

    /// A gain as wide as a head norms each head on its own.
    pub fn rms_norm(&mut self, x: Value, gain: Weight, eps: f32) -> Value {
        self.rms_norm_with_offset(x, gain, 0.0, eps)
    }

    /// [`Self::rms_norm`] that multiplies by `offset + gain`. Gemma 3's offset is 1.
    pub fn rms_norm_with_offset(&mut self, x: Value, gain: Weight, offset: f32, eps: f32) -> Value {
        self.normalize(x, Norm { size: self[gain].cols(), gain: Some(gain), offset, bias: None, eps })
    }

    /// An RMS norm of every `size` channels, which are a head or the whole row.
    pub fn rms_norm_without_gain(&mut self, x: Value, size: usize, eps: f32) -> Value {
        self.normalize(x, Norm { size, gain: None, offset: 1.0, bias: None, eps })
    }

    /// `activation(x)`
    pub fn activate(&mut self, x: Value, activation: Activation) -> Value {
        check(activation);
        self.elementwise(Op::Activate { x, activation })
    }

    /// `activation(gate) · up`. The gate is as wide as `up`, or has one entry for each head, or one for the row.
    pub fn gated(&mut self, mut gate: Value, up: Value, activation: Activation) -> Value {
        check(activation);
        let (heads, width) = (self[gate].width, self[up].width);
        assert!(width.is_multiple_of(heads), "a gate of {heads} entries does not divide {width} channels");
        if heads < width {
            gate = self.push(Op::Columns { x: gate, map: ColumnMap::Repeat }, width, self[gate].rows);
        }
        self.elementwise(Op::Gated { gate, up, activation })
    }

    /// The tanh form, as GPT-2 has it.
    pub fn gelu(&mut self, x: Value) -> Value {
        self.activate(x, Activation::Gelu)
    }

    /// `silu(gate) · up`, as Llama has it.
    pub fn gated_silu(&mut self, gate: Value, up: Value) -> Value {
        self.gated(gate, up, Activation::Silu)
    }

    /// `cap · tanh(x / cap)`. It is the one op that may follow the head of a model that is trained.
    pub fn soft_cap(&mut self, x: Value, cap: f32) -> Value {
        self.activate(x, Activation::SoftCap(cap))
    }

    /// `x · factor`
    pub fn scale(&mut self, x: Value, factor: f32) -> Value {
        self.elementwise(Op::Scale { x, factor })
    }

    /// `x · weight`. The weight is one row as wide as `x`, or a single value, which is never trained.
    pub fn scale_by(&mut self, x: Value, weight: Weight) -> Value {
        self.check_vectors([weight], if self[weight].cols() == 1 { 1 } else { self[x].width });
        self.elementwise(Op::ScaleBy { x, weight })
    }

    /// The sum of two values of one shape.
    pub fn add(&mut self, a: Value, b: Value) -> Value {
        self.elementwise(Op::Add { a, b })
    }

    /// `a · b`, where `a` may be narrower, like the gate of [`Self::gated`].
    pub fn mul(&mut self, a: Value, b: Value) -> Value {
        self.gated(a, b, Activation::Identity)
    }

    /// Some columns of each row.
    pub fn slice(&mut self, x: Value, columns: Range<usize>) -> Value {
        assert!(!columns.is_empty() && columns.end <= self[x].width, "{columns:?} is no slice of {} columns", self[x].width);
        self.push(Op::Columns { x, map: ColumnMap::Slice(columns.start) }, columns.len(), self[x].rows)
    }

    /// The weights that no training changes: the single values of [`Self::scale_by`], which PyTorch keeps as buffers.
    pub(super) fn constants(&self) -> BTreeSet<Weight> {
        let weights =
            self.nodes.iter().filter_map(|node| if let Op::ScaleBy { weight, .. } = node.op { Some(weight) } else { None });
        weights.filter(|&weight| self[weight].cols() == 1).collect()
    }

    fn normalize(&mut self, x: Value, norm: Norm) -> Value {
        self.check_vectors(norm.weights(), norm.size);
        assert!(self[x].width.is_multiple_of(norm.size), "a norm of {} channels does not divide {}", norm.size, self[x].width);
        self.elementwise(Op::Norm { x, norm })
    }
}

fn check(activation: Activation) {
    if let Activation::SoftCap(bound) | Activation::ClampedSwiglu(bound) = activation {
        assert!(bound.is_normal() && bound > 0.0, "{activation:?} needs a positive bound");
    }
}
