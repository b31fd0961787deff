@group(0) @binding(3) var<storage> weights: array<mat4x4f>;

alias Chunk = mat4x4f;

fn load(index: u32) -> Chunk { return weights[index]; }
fn widen(chunk: Chunk) -> mat4x4f { return chunk; }
fn scaling(chunk: Chunk) -> vec2f { return vec2(1.0, 0.0); }
