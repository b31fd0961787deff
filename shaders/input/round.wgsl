// Activations for integer weights: each is two int8 digits, with a scale for every chunk of 16.
// One digit is not enough. Real models have outliers, beside which it moves a layer's result by several percent.
#import common/quad: magnitude_bits

const BASE = 254;

struct Digits { high: vec4u, low: vec4u }
struct Rounded { digits: Digits, scale: f32 }

fn round_chunk(chunk: mat4x4f) -> Rounded {
    let bits = max(max(magnitude_bits(chunk[0]), magnitude_bits(chunk[1])), max(magnitude_bits(chunk[2]), magnitude_bits(chunk[3])));
    let amax = bitcast<f32>(bits);
    var digits: Digits;
    /* unroll */ for (var q = 0u; q < 4u; q++) {
        let unit = chunk[q] * (1.0 / max(amax, 1e-30));
        digits.high[q] = pack4x8snorm(unit);
        digits.low[q] = pack4x8snorm((unit - unpack4x8snorm(digits.high[q])) * f32(BASE));
    }
    return Rounded(digits, amax / 127.0 / f32(BASE));
}

fn dot_bytes(a: vec4u, b: vec4u) -> i32 {
    return dot4I8Packed(a.x, b.x) + dot4I8Packed(a.y, b.y) + dot4I8Packed(a.z, b.z) + dot4I8Packed(a.w, b.w);
}

fn dot_digits(bytes: vec4u, digits: Digits) -> f32 {
    return f32(dot_bytes(bytes, digits.high) * BASE + dot_bytes(bytes, digits.low));
}

fn sum_digits(digits: Digits) -> f32 {
    return dot_digits(vec4(0x01010101u), digits);
}
