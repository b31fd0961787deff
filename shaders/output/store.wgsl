// Stores the value, after any of these.
override OUT_QUADS: u32;
override FACTOR: f32;
override GELU: bool;
override GELU_SLOPE: bool; // times gelu′(other)
override RESIDUAL: bool;   // plus other
override ADD_TO_Y: bool;

@group(0) @binding(5) var<storage, read_write> y: array<vec4f>; // [rows, OUT_QUADS]
@group(0) @binding(6) var<storage> other: array<vec4f>;         // [rows, OUT_QUADS]

const GELU_LINEAR = 1.5957691216;
const GELU_CUBIC = 0.044715 * GELU_LINEAR;

// ½(1 + tanh z) is the sigmoid of 2z. That form does not cancel for negative z, and Metal's tanh overflows.
fn gelu_gate(value: vec4f) -> vec4f {
    let near = clamp(value, vec4(-10.0), vec4(10.0));
    return sigmoid(near * (GELU_LINEAR + GELU_CUBIC * near * near));
}

fn gelu_slope(value: vec4f) -> vec4f {
    let near = clamp(value, vec4(-10.0), vec4(10.0));
    let gate = gelu_gate(value);
    return gate + near * gate * gelu_gate(-value) * (GELU_LINEAR + 3.0 * GELU_CUBIC * near * near);
}

fn emit(row: u32, quad: u32, value: vec4f) {
    let at = row * OUT_QUADS + quad;
    var result = value * FACTOR;
    if GELU { result *= gelu_gate(value); }
    if GELU_SLOPE { result *= gelu_slope(other[at]); }
    if RESIDUAL { result += other[at]; }
    if ADD_TO_Y { result += y[at]; }
    y[at] = result;
}
