//! The activation functions, as one table. The CPU, the shaders and both of their gradients read it.

use std::f32::consts::{FRAC_2_SQRT_PI, SQRT_2};

/// An element-wise function. It serves alone, or on the gate of `activation(gate) · up`.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Activation {
    /// The tanh form, `½x(1 + tanh(√(2/π)(x + 0.044715x³)))`.
    Gelu,
    /// `x · sigmoid(x)`
    Silu,
    /// The exact form, `½x(1 + erf(x/√2))`, as BERT has it.
    GeluErf,
    /// `1 / (1 + e⁻ˣ)`
    Sigmoid,
    /// `x`. As a gate it makes a plain product.
    Identity,
    /// `c · tanh(x / c)`, for a positive c.
    SoftCap(f32),
    /// gpt-oss's, for a positive limit c: `g · sigmoid(1.702g)` with `g = min(x, c)`. As a gate it multiplies
    /// `clamp(up, −c, c) + 1`.
    ClampedSwiglu(f32),
}

/// The functions that each back end implements, with their slopes: `src/cpu/activation.rs` and
/// `shaders/common/activation.wgsl`.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Form {
    Identity,
    /// `x · sigmoid(linear · x + cubic · x³)`
    Swish,
    /// `x · Φ(x)`, where Φ is the standard normal distribution function.
    Erf,
    Sigmoid,
    /// `tanh(linear · x) / linear`
    Tanh,
}

/// A row of the table.
#[derive(Clone, Copy)]
pub(crate) struct Formula {
    /// Those of the op alone, of the gated op and of the op's gradient.
    pub names: [&'static str; 3],
    pub form: Form,
    pub linear: f32,
    pub cubic: f32,
    /// That of [`Activation::ClampedSwiglu`].
    pub limit: Option<f32>,
}

/// `½(1 + tanh z)` is `sigmoid(2z)`. That form does not cancel for negative z, and Metal's tanh overflows.
const GELU: f32 = FRAC_2_SQRT_PI * SQRT_2;

impl Activation {
    pub(crate) fn formula(self) -> Formula {
        let row = |names, form| Formula { names, form, linear: 1.0, cubic: 0.0, limit: None };
        match self {
            Self::Gelu => {
                Formula { linear: GELU, cubic: GELU * 0.044715, ..row(["gelu", "gated_gelu", "gelu_grad"], Form::Swish) }
            }
            Self::Silu => row(["silu", "gated_silu", "silu_grad"], Form::Swish),
            Self::GeluErf => row(["gelu_erf", "gated_gelu_erf", "gelu_erf_grad"], Form::Erf),
            Self::Sigmoid => row(["sigmoid", "gated_sigmoid", "sigmoid_grad"], Form::Sigmoid),
            Self::Identity => row(["identity", "mul", "identity_grad"], Form::Identity),
            Self::SoftCap(cap) => {
                Formula { linear: cap.recip(), ..row(["soft_cap", "gated_soft_cap", "soft_cap_grad"], Form::Tanh) }
            }
            Self::ClampedSwiglu(limit) => Formula {
                linear: 1.702,
                limit: Some(limit),
                ..row(["clamped_swish", "clamped_swiglu", "clamped_swish_grad"], Form::Swish)
            },
        }
    }
}
