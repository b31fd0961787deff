// The input is silu(gate) * up.
@group(0) @binding(1) var<storage> gate: array<vec4f>; // [rows, IN_QUADS]
@group(0) @binding(9) var<storage> up: array<vec4f>;

fn source(row: u32, quad: u32) -> vec4f {
    return silu(gate[row * IN_QUADS + quad]) * up[row * IN_QUADS + quad];
}
