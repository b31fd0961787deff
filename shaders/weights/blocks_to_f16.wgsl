// A quad of a block format, for the matrix units. A byte in the low bits of the f16 16.0 adds a 64th of itself, so two
// weights widen at once with no conversion instruction. The scale takes the 64 back, which keeps a small one normal.
#import weights/*: Load, levels, scaling
#import weights/blocks: ZERO
#import weights/matrix: OFFSET

fn decode_f16(load: Load, quad: u32) -> vec4<f16> {
    let bytes = levels(load, quad);
    let pairs = (vec2(bytes, bytes >> 8u) & vec2(0x00ff00ffu)) | vec2(0x4c004c00u);
    let integers = bitcast<vec4<f16>>(pairs) - f16(16.0 + f32(ZERO) / 64.0);
    var scaled = integers * f16(64.0 * scaling(load, quad).x);
    if OFFSET { scaled += f16(scaling(load, quad).y); }
    return scaled.xzyw;
}
