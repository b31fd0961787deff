// Integers of 4 to 6 bits: every chunk's low nibbles, then the higher bits. Byte b of a word holds element b of
// several quads, so a shift and a mask give a whole quad.
override ZERO: u32;

const EACH_BYTE = 0x01010101u;

@group(0) @binding(3) var<storage> weights: array<vec2u>;

struct Chunk { low: vec2u, high: u32, scaling: vec2f }

fn word(index: u32) -> u32 { return weights[index / 2u][index % 2u]; }

fn load(index: u32) -> Chunk {
    const HIGH_AT = 2u * CHANNELS * CHUNKS;
    var high = 0u;
    if BITS == 5u { high = word(HIGH_AT + index / 2u) >> (index % 2u * 4u); }
    if BITS == 6u { high = word(HIGH_AT + index); }
    return Chunk(weights[index], high, load_scaling(index));
}

fn integers(chunk: Chunk) -> vec4u {
    let low = (chunk.low.xxyy >> vec4(0u, 4u, 0u, 4u)) & vec4(15u * EACH_BYTE);
    let high = (vec4(chunk.high) >> (LANES * (BITS - 4u))) & vec4(((1u << (BITS - 4u)) - 1u) * EACH_BYTE);
    let levels = low | (high << vec4(4u));
    if ZERO == 0u { return levels; }
    // Takes ZERO from each byte, with no borrow from its neighbour.
    return (levels + (128u - ZERO) * EACH_BYTE) ^ vec4(128u * EACH_BYTE);
}
