//! The description of a tensor that a model must have.

use crate::{graph::Pairing, tensor::Tensor};

/// The output matrix of a model that does not tie it to the embedding.
pub const HEAD: &str = "lm_head.weight";

/// A tensor that a model must have.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Param {
    /// Its Hugging Face name.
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
    /// The channels in a head of its layer's attention.
    pub(crate) head_size: Option<usize>,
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
    /// One row.
    Bias,
}

impl Param {
    /// Whether it is a gain or a bias, which files store with one dimension.
    pub fn is_vector(&self) -> bool {
        matches!(self.role, Role::Gain | Role::Bias)
    }

    /// Whether it multiplies or embeds tokens. These are the tensors that are worth quantizing.
    pub fn is_matrix(&self) -> bool {
        !self.is_vector() && self.kind != "position_embd"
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
