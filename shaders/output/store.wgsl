// y = gelu(value) + residual, each part optional.
override OUT_QUADS: u32;
override GELU: bool;
override RESIDUAL: bool;

@group(0) @binding(5) var<storage, read_write> y: array<vec4f>; // [rows, OUT_QUADS]
@group(0) @binding(6) var<storage> residual: array<vec4f>;      // [rows, OUT_QUADS]

// ½(1 + tanh z) is the sigmoid of 2z. That form does not cancel for negative z, and Metal's tanh overflows.
fn gelu(value: vec4f) -> vec4f {
    let near = clamp(value, vec4(-10.0), vec4(10.0));
    return value * sigmoid(1.5957691216 * (near + 0.044715 * near * near * near));
}

fn emit(row: u32, quad: u32, value: vec4f) {
    let at = row * OUT_QUADS + quad;
    var result = value;
    if GELU { result = gelu(result); }
    if RESIDUAL { result += residual[at]; }
    y[at] = result;
}
