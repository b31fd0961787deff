// The input is activation(gate) * up.
#import common/activation: activate
#import input/rows: IN_QUADS

override IN_ACTIVATION: vec2f;

@group(0) @binding(1) var<storage> gate: array<vec4f>; // [rows, IN_QUADS]
@group(0) @binding(9) var<storage> up: array<vec4f>;

fn source(row: u32, quad: u32) -> vec4f {
    return activate(gate[row * IN_QUADS + quad], IN_ACTIVATION) * up[row * IN_QUADS + quad];
}
