//! The ops. Activations are f32 `[rows, width]`, and a row is a token.

use std::sync::Arc;

/// The result of an op: its index in [`super::Graph::nodes`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Value(pub usize);

/// An index in [`super::Graph::weights`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Weight(pub usize);

#[derive(Clone, Debug)]
pub enum Op {
    /// Row `by` of `table`.
    Embed {
        table: Weight,
        by: Lookup,
    },
    /// `weight · x + bias`
    Linear {
        x: Value,
        weight: Weight,
        bias: Option<Weight>,
    },
    Norm {
        x: Value,
        norm: Norm,
    },
    Rope {
        x: Value,
        rope: Rope,
    },
    /// Stores each row's `k` and `v` in the cache, then mixes the values at and before the row's position by
    /// `softmax(q·k / √size)`.
    Attention {
        q: Value,
        k: Value,
        v: Value,
        heads: Heads,
    },
    /// `½x(1 + tanh(√(2/π)(x + 0.044715x³)))`
    Gelu {
        x: Value,
    },
    /// `gate / (1 + e^−gate) · up`
    GatedSilu {
        gate: Value,
        up: Value,
    },
    Add {
        a: Value,
        b: Value,
    },
    /// The rows that the step's picks name, in their order.
    SelectRows {
        x: Value,
    },
}

impl Op {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed { .. } => "embed",
            Self::Linear { .. } => "linear",
            Self::Norm { norm: Norm { bias: Some(_), .. }, .. } => "layer_norm",
            Self::Norm { .. } => "rms_norm",
            Self::Rope { .. } => "rope",
            Self::Attention { .. } => "attention",
            Self::Gelu { .. } => "gelu",
            Self::GatedSilu { .. } => "gated_silu",
            Self::Add { .. } => "add",
            Self::SelectRows { .. } => "select_rows",
        }
    }

    pub fn inputs(&self) -> Vec<Value> {
        match *self {
            Self::Embed { .. } => vec![],
            Self::Linear { x, .. } | Self::Norm { x, .. } | Self::Rope { x, .. } | Self::Gelu { x } | Self::SelectRows { x } => {
                vec![x]
            }
            Self::GatedSilu { gate: a, up: b } | Self::Add { a, b } => vec![a, b],
            Self::Attention { q, k, v, .. } => vec![q, k, v],
        }
    }
}

/// What an embedding is indexed by.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lookup {
    Token,
    Position,
}

/// With a bias, layer norm: `(x − mean) / √(variance + eps) · gain + bias`.
/// Without, RMS norm: `x / √(mean(x²) + eps) · gain`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub gain: Weight,
    pub bias: Option<Weight>,
    pub eps: f32,
}

/// Query head h reads key/value head `h / (query / kv)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Heads {
    pub query: usize,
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

/// Rotary positions: pair i of every head turns by `position · frequencies[i]`,
/// `(u, v) → (u cos − v sin, u sin + v cos)`.
#[derive(Clone, Debug, PartialEq)]
pub struct Rope {
    pub frequencies: Arc<[f32]>,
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
    pub fn head_size(&self) -> usize {
        2 * self.frequencies.len()
    }

    /// `[cos, sin]` of each pair's angle.
    pub fn turns(&self, position: usize) -> impl Iterator<Item = [f32; 2]> {
        self.frequencies.iter().map(move |frequency| {
            let (sin, cos) = (position as f32 * frequency).sin_cos();
            [cos, sin]
        })
    }
}
