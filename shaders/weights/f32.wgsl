@group(0) @binding(3) var<storage> weights: array<mat4x4f>;

alias Chunk = mat4x4f;

fn load(index: u32) -> Chunk { return weights[index]; }
fn widen(chunk: Chunk) -> mat4x4f { return chunk; }
fn scale_of(chunk: Chunk) -> f32 { return 1.0; }
