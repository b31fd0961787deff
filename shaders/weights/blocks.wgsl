// What all block formats share. The buffer holds every chunk's integers, then the groups' factors, if the format has
// them, then the blocks' scales. src/gpu/repack.rs lays it out. Needs bytes.wgsl or nibbles.wgsl.
override BITS: u32;
override BLOCK: u32; // chunks that share a scale
override FACTORS: bool;
override WIDE_SCALE: bool;

const FACTORS_AT = CHANNELS * CHUNKS / 2u * BITS; // in words
const SCALES_AT = FACTORS_AT + select(0u, CHANNELS * CHUNKS / 4u, FACTORS);

fn load_scaling(index: u32) -> vec2f {
    let block = index / BLOCK;
    if WIDE_SCALE { return vec2(bitcast<f32>(word(SCALES_AT + block)), 0.0); }
    var scaling = unpack2x16float(word(SCALES_AT + select(block / 2u, block, OFFSET)));
    if !OFFSET { scaling = vec2(select(scaling.x, scaling.y, block % 2u == 1u), 0.0); }
    if !FACTORS { return scaling; }
    // With an offset, two chunks share a pair of factors. Without, each has one.
    let byte = select(index % 4u, index & 2u, OFFSET);
    return scaling * vec2f(unpack4xI8(word(FACTORS_AT + index / 4u) >> (8u * byte)).xy);
}

fn scaling(chunk: Chunk) -> vec2f {
    return chunk.scaling;
}

fn widen(chunk: Chunk) -> mat4x4f {
    let bytes = integers(chunk);
    return mat4x4(vec4f(unpack4xI8(bytes.x)), vec4f(unpack4xI8(bytes.y)), vec4f(unpack4xI8(bytes.z)), vec4f(unpack4xI8(bytes.w)));
}
