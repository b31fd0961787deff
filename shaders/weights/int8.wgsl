// int8 in groups of 32: all the integers, then an f16 scale for each group.
@group(0) @binding(3) var<storage> weights: array<vec4u>;

struct Chunk { bytes: vec4u, scale: f32 }

fn load(index: u32) -> Chunk {
    let group = index / 2u;
    let scales = unpack2x16float(weights[CHANNELS * CHUNKS + group / 8u][group / 2u % 4u]);
    return Chunk(weights[index], select(scales.x, scales.y, group % 2u == 1u));
}

fn scale_of(chunk: Chunk) -> f32 { return chunk.scale; }
fn integers(chunk: Chunk) -> vec4u { return chunk.bytes; }

fn widen(chunk: Chunk) -> mat4x4f {
    return mat4x4(widen_quad(chunk.bytes.x), widen_quad(chunk.bytes.y), widen_quad(chunk.bytes.z), widen_quad(chunk.bytes.w));
}

fn widen_quad(word: u32) -> vec4f {
    return vec4f(unpack4xI8(word));
}
