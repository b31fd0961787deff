// Activations from narrow_f16.wgsl that stand in for a matrix, each row with its factor from backward/balance.wgsl.
@group(0) @binding(3) var<storage> weights: array<vec4u>; // [rows, 2 * CHUNKS]
@group(0) @binding(4) var<storage> factors: array<f32>;   // [1 + rows]

struct Chunk { low: vec4u, high: vec4u, factor: f32 }

fn load(index: u32) -> Chunk { return Chunk(weights[2u * index], weights[2u * index + 1u], factors[1u + index / CHUNKS]); }
fn scaling(chunk: Chunk) -> vec2f { return vec2(chunk.factor, 0.0); }

fn widen(chunk: Chunk) -> mat4x4f {
    return mat4x4(unpack_halves(chunk.low.xy), unpack_halves(chunk.low.zw), unpack_halves(chunk.high.xy), unpack_halves(chunk.high.zw));
}
