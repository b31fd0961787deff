// A quad of f32, bf16 or FP8, for the matrix units.
#import weights/*: Load, widen

fn decode_f16(load: Load, quad: u32) -> vec4<f16> { return vec4<f16>(widen(load, quad)); }
