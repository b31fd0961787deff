// Writes rows of f16 for matmul/coop.wgsl. Each row is scaled by a power of two to sit high in f16's range, so none
// overflows. Its scale follows its values.
#import common/quad: pack_halves

override PREPARED_CHUNKS: u32; // the values of a row, padded with zeros
override PREPARED_PITCH: u32;  // in chunks

const PREPARED_QUADS = 4u * PREPARED_CHUNKS;

@group(0) @binding(11) var<storage, read_write> prepared: array<vec2u>; // [rows, 4 * PREPARED_PITCH]

// Stores the scale of a row whose largest magnitude has these bits, and returns the factor for its values.
fn store_scale(row: u32, magnitude: u32, thread: u32) -> f32 {
    let scale = max(bitcast<f32>(magnitude & 0x7f800000u), 0x1p-100f) * 0x1p-14f;
    if thread == 0u { prepared[row * 4u * PREPARED_PITCH + PREPARED_QUADS] = vec2(bitcast<u32>(scale)); }
    return 1.0 / scale;
}

fn store_halves(row: u32, quad: u32, scaled: vec4f) {
    if quad < PREPARED_QUADS { prepared[row * 4u * PREPARED_PITCH + quad] = pack_halves(scaled); }
}
