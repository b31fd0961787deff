//! The activation functions, as one table. The CPU, the shaders and both of their gradients read it.

use std::f32::consts::{FRAC_2_SQRT_PI, SQRT_2};

/// An element-wise function of the form `x · sigmoid(linear · x + cubic · x³)`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Activation {
    /// The tanh form, `½x(1 + tanh(√(2/π)(x + 0.044715x³)))`.
    Gelu,
    /// `x · sigmoid(x)`
    Silu,
}

/// A row of the table.
pub(crate) struct Formula {
    /// Those of the op alone, of the gated op and of the op's gradient.
    pub names: [&'static str; 3],
    pub linear: f32,
    pub cubic: f32,
}

/// `½(1 + tanh z)` is `sigmoid(2z)`. That form does not cancel for negative z, and Metal's tanh overflows.
const GELU: f32 = FRAC_2_SQRT_PI * SQRT_2;

impl Activation {
    pub(crate) fn formula(self) -> Formula {
        match self {
            Self::Gelu => Formula { names: ["gelu", "gated_gelu", "gelu_grad"], linear: GELU, cubic: GELU * 0.044715 },
            Self::Silu => Formula { names: ["silu", "gated_silu", "silu_grad"], linear: 1.0, cubic: 0.0 },
        }
    }
}
