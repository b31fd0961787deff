// Activations as int8, with a scale for each chunk of 16, and their product with integer weights.
struct Rounded { bytes: vec4u, scale: f32 }

fn round_chunk(chunk: mat4x4f) -> Rounded {
    let bits = max(max(magnitude_bits(chunk[0]), magnitude_bits(chunk[1])), max(magnitude_bits(chunk[2]), magnitude_bits(chunk[3])));
    let peak = bitcast<f32>(bits);
    let unit = chunk * (1.0 / max(peak, 1e-30));
    return Rounded(vec4(pack4x8snorm(unit[0]), pack4x8snorm(unit[1]), pack4x8snorm(unit[2]), pack4x8snorm(unit[3])), peak / 127.0);
}

fn dot_bytes(a: vec4u, b: vec4u) -> f32 {
    return f32(dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w));
}

fn sum_bytes(bytes: vec4u) -> f32 {
    return dot_bytes(bytes, vec4(0x01010101u));
}
