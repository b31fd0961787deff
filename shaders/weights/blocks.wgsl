// What all block formats share. The buffer holds all the integers, then the groups' factors, if the format has them, then
// the blocks' scales. src/gpu/repack.rs lays it out.
// bytes.wgsl or a levels_*.wgsl gives `levels(load, quad)`: four unsigned bytes, each an integer plus ZERO.
#import common/quad: LANES
#import weights/*: Load, levels
#import weights/matrix: CHANNELS, CHUNKS, OFFSET

override BITS: u32; // in a level
override STORED_BITS: u32;
override ZERO: u32;
override BLOCK: u32; // chunks that share a scale
override FACTORS: bool;
override SCALE_BYTES: u32; // an exponent; an f16; an f32, or an f16 and the offset

const EACH_BYTE = 0x01010101u;
const SIGN_BITS = 0x80808080u;
const FACTORS_AT = CHANNELS * CHUNKS / 2u * STORED_BITS; // in words
const SCALES_AT = FACTORS_AT + select(0u, CHANNELS * CHUNKS / 4u, FACTORS);

@group(0) @binding(3) var<storage> weights: array<vec4u>;

// The words that hold the scale and the factors of a load, which starts at `chunk`.
struct Scales { scale: u32, factors: u32, chunk: u32 }

fn word(index: u32) -> u32 { return weights[index / 4u][index % 4u]; }

fn load_scales(chunk: u32) -> Scales {
    var factors = 0u;
    if FACTORS { factors = word(FACTORS_AT + chunk / 4u); }
    return Scales(word(SCALES_AT + chunk / BLOCK / (4u / SCALE_BYTES)), factors, chunk);
}

fn scaling(load: Load, quad: u32) -> vec2f {
    let scales = load.scales;
    let stored = scales.scale >> (scales.chunk / BLOCK % (4u / SCALE_BYTES) * 8u * SCALE_BYTES);
    if SCALE_BYTES == 1u { return vec2(0.5 * bitcast<f32>((stored & 255u) << 23u), 0.0); }
    var result = widen_scales(stored);
    if !OFFSET { result = vec2(select(result.x, bitcast<f32>(stored), SCALE_BYTES == 4u), 0.0); }
    if !FACTORS { return result; }
    // Each chunk has a byte, which in Q2_K holds both its factors. With other offsets, two chunks share a pair of bytes.
    let own = (scales.chunk + quad / 4u) % 4u;
    if OFFSET && BITS == 2u { return result * vec2f((vec2(scales.factors) >> (8u * own + vec2(0u, 4u))) & vec2(15u)); }
    let byte = select(own, scales.chunk & 2u, OFFSET);
    return result * vec2f(unpack4xI8(scales.factors >> (8u * byte)).xy);
}

// Two f16. Small blocks have subnormal scales, which `unpack2x16float` may flush to zero.
fn widen_scales(pair: u32) -> vec2f {
    let bits = vec2(pair, pair >> 16u);
    let smallest_normal = ((bits & vec2(0x8000u)) << vec2(16u)) | vec2(0x38800000u);
    let subnormal = bitcast<vec2f>(smallest_normal | ((bits & vec2(0x3ffu)) << vec2(13u))) - bitcast<vec2f>(smallest_normal);
    return select(unpack2x16float(pair), subnormal, (bits & vec2(0x7c00u)) == vec2u());
}

// A byte in the low bits of 2²³ is a float already, so no conversion instruction is needed.
fn widen(load: Load, quad: u32) -> vec4f {
    let bytes = (vec4(levels(load, quad)) >> (8u * LANES)) & vec4(255u);
    return bitcast<vec4f>(bytes | vec4(0x4b000000u)) - f32(0x800000u + ZERO);
}

// Takes ZERO from each byte, with no borrow from its neighbour.
fn signed_bytes(load: Load, quad: u32) -> u32 {
    return (levels(load, quad) + (128u - ZERO) * EACH_BYTE) ^ SIGN_BITS;
}
