// The input is activation(gate) * up. The gate may have one entry for each head, and `up` may be a slice of wider rows.
#import common/activation: Activation, gated
#import common/quad: LANES
#import input/rows: WIDTH

override IN_ACTIVATION: Activation;
override GATE_WIDTH: u32;
override UP_PITCH: u32; // in quads, like UP_START
override UP_START: u32;

@group(0) @binding(1) var<storage> gate: array<vec4f>; // [rows, GATE_WIDTH in quads]
@group(0) @binding(9) var<storage> up: array<vec4f>;   // [rows, UP_PITCH]

fn gate_quad(row: u32, quad: u32) -> vec4f {
    let first = row * ((GATE_WIDTH + 3u) / 4u);
    if GATE_WIDTH == WIDTH { return gate[first + quad]; }
    let head = min(4u * quad + LANES, vec4(WIDTH - 1u)) / (WIDTH / GATE_WIDTH);
    let at = first + head / 4u;
    return vec4(gate[at.x][head.x % 4u], gate[at.y][head.y % 4u], gate[at.z][head.z % 4u], gate[at.w][head.w % 4u]);
}

fn source(row: u32, quad: u32) -> vec4f {
    return gated(gate_quad(row, quad), up[row * UP_PITCH + UP_START + quad], IN_ACTIVATION);
}
