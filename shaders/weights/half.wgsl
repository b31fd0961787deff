// f16 or bf16. Neither needs a device feature.
override BRAIN_FLOAT: bool;

@group(0) @binding(3) var<storage> weights: array<Chunk>;

struct Chunk { low: vec4u, high: vec4u }

fn load(index: u32) -> Chunk { return weights[index]; }
fn scaling(chunk: Chunk) -> vec2f { return vec2(1.0, 0.0); }

fn widen(chunk: Chunk) -> mat4x4f {
    return mat4x4(widen_quad(chunk.low.xy), widen_quad(chunk.low.zw), widen_quad(chunk.high.xy), widen_quad(chunk.high.zw));
}

fn widen_quad(words: vec2u) -> vec4f {
    if BRAIN_FLOAT {
        return bitcast<vec4f>(vec4(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
    }
    return unpack_halves(words);
}
