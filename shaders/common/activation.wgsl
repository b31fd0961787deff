// The activation functions and their derivatives.
const GELU_LINEAR = 1.5957691216;
const GELU_CUBIC = 0.044715 * GELU_LINEAR;

fn sigmoid(x: vec4f) -> vec4f { return 1.0 / (1.0 + exp(min(-x, vec4(80.0)))); }

fn silu(x: vec4f) -> vec4f { return x * sigmoid(x); }
fn silu_slope(x: vec4f) -> vec4f { return sigmoid(x) * (1.0 + x * sigmoid(-x)); }

// ½(1 + tanh z) is the sigmoid of 2z. That form does not cancel for negative z, and Metal's tanh overflows.
fn gelu_gate(x: vec4f) -> vec4f {
    let near = clamp(x, vec4(-10.0), vec4(10.0));
    return sigmoid(near * (GELU_LINEAR + GELU_CUBIC * near * near));
}

fn gelu(x: vec4f) -> vec4f { return x * gelu_gate(x); }

fn gelu_slope(x: vec4f) -> vec4f {
    let near = clamp(x, vec4(-10.0), vec4(10.0));
    return gelu_gate(x) * (1.0 + near * gelu_gate(-x) * (GELU_LINEAR + 3.0 * GELU_CUBIC * near * near));
}
