// f32 activations that stand in for a matrix.
override STAND_IN_WIDTH: u32;

const STAND_IN_QUADS = (STAND_IN_WIDTH + 3u) / 4u;

@group(0) @binding(3) var<storage> weights: array<vec4f>; // [rows, STAND_IN_QUADS]

alias Chunk = mat4x4f;

fn load(index: u32) -> Chunk {
    var chunk: Chunk;
    for (var q = 0u; q < 4u; q++) {
        let quad = index % CHUNKS * 4u + q;
        let stored = weights[index / CHUNKS * STAND_IN_QUADS + min(quad, STAND_IN_QUADS - 1u)];
        chunk[q] = select(vec4f(), stored, 4u * quad + LANES < vec4(STAND_IN_WIDTH));
    }
    return chunk;
}

fn widen(chunk: Chunk) -> mat4x4f { return chunk; }
fn scaling(chunk: Chunk) -> vec2f { return vec2(1.0, 0.0); }
