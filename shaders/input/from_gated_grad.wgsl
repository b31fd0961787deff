// The input is the gradient of activation(gate) * up for `gate`. If it is twice as wide, the gradient for `up` follows.
#import common/activation: activate, activation_slope

override GATE_QUADS: u32;
override IN_ACTIVATION: vec2f;

@group(0) @binding(1) var<storage> dy: array<vec4f>; // [rows, GATE_QUADS]
@group(0) @binding(9) var<storage> gate: array<vec4f>;
@group(0) @binding(10) var<storage> up: array<vec4f>;

fn source(row: u32, quad: u32) -> vec4f {
    let at = row * GATE_QUADS + quad % GATE_QUADS;
    if quad < GATE_QUADS { return dy[at] * up[at] * activation_slope(gate[at], IN_ACTIVATION); }
    return dy[at] * activate(gate[at], IN_ACTIVATION);
}
