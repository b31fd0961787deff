// Activations for integer weights: each is two int8 digits, with a scale for every chunk of 16.
// One digit is not enough. Real models have outliers, beside which it moves a layer's result by several percent.
#import common/quad: magnitude_bits

const BASE = 256;
const LARGEST = f32(127 * BASE + 127);
// Adding 1.5 × 2²³ rounds a float into its low bits, with no conversion instruction. The 128 centres the low digit.
const ROUNDER = 0x1.8p23f + 128.0;

struct Digits { high: vec4u, low: vec4u }
struct Rounded { digits: Digits, scale: f32 }

fn round_chunk(chunk: mat4x4f) -> Rounded {
    let bits = max(max(magnitude_bits(chunk[0]), magnitude_bits(chunk[1])), max(magnitude_bits(chunk[2]), magnitude_bits(chunk[3])));
    let amax = bitcast<f32>(bits);
    var digits: Digits;
    /* unroll */ for (var q = 0u; q < 4u; q++) {
        let numbers = bitcast<vec4u>(chunk[q] * (LARGEST / max(amax, 1e-30)) + ROUNDER);
        let pairs = (numbers.xy & vec2(0xffffu)) | (numbers.zw << vec2(16u));
        digits.high[q] = ((pairs.x >> 8u) & 0x00ff00ffu) | (pairs.y & 0xff00ff00u);
        digits.low[q] = ((pairs.x & 0x00ff00ffu) | ((pairs.y << 8u) & 0xff00ff00u)) ^ 0x80808080u;
    }
    return Rounded(digits, amax / LARGEST);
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
