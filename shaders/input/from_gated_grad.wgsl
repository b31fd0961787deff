// The input is the gradient of activation(gate) * up: that for `gate`, that for `up`, or both side by side.
#import common/activation: Activation, gate_grad, up_grad

override GATE_QUADS: u32;
override FOR_GATE: bool; // the first GATE_QUADS of a row are the gradient for `gate`
override IN_ACTIVATION: Activation;

@group(0) @binding(1) var<storage> dy: array<vec4f>; // [rows, GATE_QUADS]
@group(0) @binding(9) var<storage> gate: array<vec4f>;
@group(0) @binding(10) var<storage> up: array<vec4f>;

fn source(row: u32, quad: u32) -> vec4f {
    let at = row * GATE_QUADS + quad % GATE_QUADS;
    if FOR_GATE && quad < GATE_QUADS { return gate_grad(dy[at], gate[at], up[at], IN_ACTIVATION); }
    return up_grad(dy[at], gate[at], up[at], IN_ACTIVATION);
}
