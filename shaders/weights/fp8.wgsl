// FP8 (E4M3): all the bytes, then an f32 scale for every 32. Where a weight is NaN, the host has made its scale so.
#import common/quad: LANES
#import weights/matrix: CHANNELS, CHUNKS

const LOAD_QUADS = 2u;

struct Load { bytes: vec2u, scale: u32 }

@group(0) @binding(3) var<storage> weights: array<vec2u>;

fn load(index: u32) -> Load { return Load(weights[index], weights[2u * CHANNELS * CHUNKS + index / 8u][index / 4u % 2u]); }
fn scaling(load: Load, quad: u32) -> vec2f { return vec2(1.0, 0.0); }

// The fields move to an f32's. A subnormal then reads as half of itself plus 2⁻⁷, and is the only number below 2⁻⁶.
fn widen(load: Load, quad: u32) -> vec4f {
    let top = vec4(select(load.bytes.x, load.bytes.y, quad == 1u)) << (24u - 8u * LANES);
    let normal = bitcast<vec4f>(((top >> vec4(4u)) & vec4(0x07f00000u)) + vec4(120u << 23u));
    let magnitude = min(normal, 2.0 * normal - 0x1p-6f);
    return bitcast<vec4f>(bitcast<vec4u>(magnitude) | (top & vec4(0x80000000u))) * bitcast<f32>(load.scale);
}
