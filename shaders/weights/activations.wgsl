// f32 activations that stand in for a matrix.
#import common/quad: LANES
#import weights/matrix: LOADS

override X_WIDTH: u32;

const LOAD_QUADS = 2u;
const X_QUADS = (X_WIDTH + 3u) / 4u;

struct Load { low: vec4f, high: vec4f, first_quad: u32 }

@group(0) @binding(3) var<storage> weights: array<vec4f>; // [rows, X_QUADS]

fn load(index: u32) -> Load {
    let first_quad = index % LOADS * LOAD_QUADS;
    let at = index / LOADS * X_QUADS + min(first_quad + LANES.xy, vec2(X_QUADS - 1u));
    return Load(weights[at.x], weights[at.y], first_quad);
}

fn widen(load: Load, quad: u32) -> vec4f {
    return select(vec4f(), select(load.low, load.high, quad == 1u), 4u * (load.first_quad + quad) + LANES < vec4(X_WIDTH));
}

fn scaling(load: Load, quad: u32) -> vec2f { return vec2(1.0, 0.0); }
