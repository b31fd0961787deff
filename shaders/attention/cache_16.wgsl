// A quad in 64 bits: four 14-bit integers that share an f32's exponent. It is as small as f16 and cannot overflow.
// Each word holds two integers in its high 28 bits, and half of the exponent in its low 4 bits.
#import common/quad: magnitude_bits

alias Cached = vec2u;

fn to_cache(quad: vec4f) -> Cached {
    let exponent = max(magnitude_bits(quad) >> 23u, 13u);
    let integers = bitcast<vec4u>(vec4i(clamp(round(quad / unit_of(exponent)), vec4(-8191.0), vec4(8191.0))));
    return (integers.xz << vec2(18u)) | ((integers.yw & vec2(0x3fffu)) << vec2(4u)) | vec2(exponent >> 4u, exponent & 15u);
}

fn from_cache(cached: Cached) -> vec4f {
    let integers = bitcast<vec4i>(cached.xxyy << vec4(0u, 14u, 0u, 14u)) >> vec4(18u);
    return vec4f(integers) * unit_of(exponent_of(cached));
}

fn exponent_of(cached: Cached) -> u32 {
    return ((cached.x & 15u) << 4u) | (cached.y & 15u);
}

// What an integer step is worth. It is infinite for a quad that was not finite.
fn unit_of(exponent: u32) -> f32 {
    return bitcast<f32>(exponent << 23u) / 4096.0;
}
