// The input is one value, after either of these.
#import common/activation: Activation, activate
#import input/rows: IN_QUADS

override IN_FACTOR: f32;
override IN_ACTIVATION: Activation;

@group(0) @binding(1) var<storage> x: array<vec4f>; // [rows, IN_QUADS]

fn source(row: u32, quad: u32) -> vec4f {
    return activate(x[row * IN_QUADS + quad] * IN_FACTOR, IN_ACTIVATION);
}
