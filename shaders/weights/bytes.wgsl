// Integers of 8 bits.
@group(0) @binding(3) var<storage> weights: array<vec4u>;

struct Chunk { bytes: vec4u, scaling: vec2f }

fn word(index: u32) -> u32 { return weights[index / 4u][index % 4u]; }
fn load(index: u32) -> Chunk { return Chunk(weights[index], load_scaling(index)); }
fn integers(chunk: Chunk) -> vec4u { return chunk.bytes; }
