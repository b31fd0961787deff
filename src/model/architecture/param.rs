//! The description of a tensor that a model must have.

use crate::{graph::Pairing, tensor::Tensor};
use anyhow::Result;
use std::{ops::Range, sync::Arc};

/// The output matrix of a model that does not tie it to the embedding.
pub const HEAD: &str = "lm_head.weight";

/// A tensor that a model must have.
#[derive(Clone, Debug, PartialEq)]
pub struct Param {
    /// Its name in the Hugging Face folder of a text-only model. Experts are named as one matrix, however they are stored.
    pub name: String,
    /// GGUF's name for its module, which is the same in every family: `attn_q`, `ffn_down` and so on.
    /// A `+` joins two that the family fuses.
    pub kind: &'static str,
    /// `None` for the embeddings, the last norm and the head.
    pub layer: Option<usize>,
    /// A matrix's outputs, a table's entries, or 1.
    pub rows: usize,
    /// A matrix's inputs, or the width of a table or a vector.
    pub cols: usize,
    /// Decides how it is initialised and stored.
    pub role: Role,
    /// The number of experts whose matrices or biases its rows hold in turn.
    pub experts: Option<usize>,
    /// What the values of a [`Role::Vector`] start as.
    pub(crate) initial: Range<f32>,
    /// The channels in a head of its layer's attention.
    pub(crate) head_size: Option<usize>,
    /// Where a Hugging Face folder has the rows and columns that are in memory.
    pub(crate) huggingface_order: Order,
    /// Where a GGUF file has them. The RoPE pairing is not part of this.
    pub(crate) gguf_order: Order,
    pub(crate) gguf_values: GgufValues,
}

/// What kind of tensor a [`Param`] holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A row for each token or position.
    Table,
    /// `[out, in]`
    Matrix,
    /// A norm's scale, as one row.
    Gain,
    /// One row, or one for each expert.
    Bias,
    /// Any other row of values. Its names have no `.weight` added.
    Vector,
    /// A depthwise convolution, `[channels, taps]`.
    Kernel,
}

/// What GGUF stores for each value `w` of a tensor.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GgufValues {
    Same,
    /// `(1 + w) · times`, for a norm that scales by `1 + w`.
    PlusOne {
        times: f32,
    },
    /// `−exp(w)`
    NegativeExp,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Axis {
    Rows,
    Columns,
}

/// How a file arranges a tensor: its row i is row `rows[i]` in memory, and likewise its columns. `None` moves nothing.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Order {
    pub rows: Option<Arc<[usize]>>,
    pub columns: Option<Arc<[usize]>>,
}

impl Role {
    /// What both formats add to a module's name.
    pub fn ending(self) -> &'static str {
        match self {
            Self::Bias => ".bias",
            Self::Vector => "",
            _ => ".weight",
        }
    }
}

impl Param {
    /// Whether files store it with one dimension.
    pub fn is_vector(&self) -> bool {
        matches!(self.role, Role::Gain | Role::Bias | Role::Vector) && self.experts.is_none()
    }

    /// Whether it multiplies or embeds tokens, and is worth quantizing. Rounding a router would change which experts run.
    pub fn is_matrix(&self) -> bool {
        matches!(self.role, Role::Table | Role::Matrix)
            && !matches!(self.kind, "position_embd" | "token_types")
            && !self.is_router()
    }

    /// The value of a [`Role::Gain`] that changes nothing.
    pub(crate) fn unit_gain(&self) -> f32 {
        if matches!(self.gguf_values, GgufValues::PlusOne { .. }) { 0.0 } else { 1.0 }
    }

    /// Whether it scores experts.
    pub(crate) fn is_router(&self) -> bool {
        self.kind.starts_with("ffn_gate_inp")
    }

    /// Reorders a `tensor` that has the rows of this one for another RoPE pairing. Only those of q and k move.
    pub(crate) fn for_pairing(&self, tensor: &Tensor, from: Pairing, to: Pairing) -> Tensor {
        let (Some(size), "attn_q" | "attn_k", true) = (self.head_size, self.kind, from != to) else { return tensor.clone() };
        let source = |row| match to {
            Pairing::Interleaved => row / 2 + row % 2 * (size / 2),
            Pairing::HalfSplit => row % (size / 2) * 2 + row / (size / 2),
        };
        tensor.reorder((0..size).map(source).collect())
    }
}

impl GgufValues {
    pub fn write(self, tensor: &Tensor) -> Result<Tensor> {
        match self {
            Self::Same => Ok(tensor.clone()),
            Self::PlusOne { times } => map(tensor, |value| (1.0 + value) * times),
            Self::NegativeExp => map(tensor, |value| -value.exp()),
        }
    }

    pub fn read(self, stored: &Tensor) -> Result<Tensor> {
        match self {
            Self::Same => Ok(stored.clone()),
            Self::PlusOne { times } => map(stored, |value| value / times - 1.0),
            Self::NegativeExp => map(stored, |value| (-value).ln()),
        }
    }
}

fn map(vector: &Tensor, change: impl Fn(f32) -> f32) -> Result<Tensor> {
    Tensor::from_f32(vector.cols(), &Vec::from_iter(vector.to_f32().into_iter().map(change)))
}

impl Order {
    /// The order that undoes this one.
    pub fn inverse(&self) -> Self {
        let invert = |order: &Arc<[usize]>| {
            let mut inverse = vec![0; order.len()];
            order.iter().enumerate().for_each(|(to, &from)| inverse[from] = to);
            inverse.into()
        };
        Self { rows: self.rows.as_ref().map(invert), columns: self.columns.as_ref().map(invert) }
    }

    /// A tensor in memory as the file has it.
    pub fn apply(&self, tensor: &Tensor) -> Tensor {
        self.apply_to_columns(&self.apply_to_rows(tensor))
    }

    pub fn apply_to_rows(&self, tensor: &Tensor) -> Tensor {
        self.rows.as_ref().map_or_else(|| tensor.clone(), |order| tensor.reorder(order.to_vec()))
    }

    pub fn apply_to_columns(&self, tensor: &Tensor) -> Tensor {
        self.columns.as_ref().map_or_else(|| tensor.clone(), |order| tensor.reorder_columns(order.clone()))
    }
}
