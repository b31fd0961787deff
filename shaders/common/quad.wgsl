// Helpers for quads: four neighbouring channels, the unit in which activations are stored.

const LANES = vec4u(0u, 1u, 2u, 3u);

// Bits order as magnitudes do, with NaN on top. So a NaN reaches the scale made from them and is not rounded away.
fn magnitude_bits(quad: vec4f) -> u32 {
    let bits = bitcast<vec4u>(quad) & vec4(0x7fffffffu);
    return max(max(bits.x, bits.y), max(bits.z, bits.w));
}

fn unpack_halves(words: vec2u) -> vec4f {
    return vec4(unpack2x16float(words.x), unpack2x16float(words.y));
}

fn pack_halves(quad: vec4f) -> vec2u {
    return vec2(pack2x16float(quad.xy), pack2x16float(quad.zw));
}

// Column i is `quad * factors[i]`.
fn outer(factors: vec4f, quad: vec4f) -> mat4x4f {
    return mat4x4(factors.x * quad, factors.y * quad, factors.z * quad, factors.w * quad);
}
