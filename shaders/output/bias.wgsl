// Where a forward matmul ends: adds the bias and hands the quad to an epilogue's emit(row, quad, value).
#import common/step: row_count
#import matmul/merge | weights/matrix: CHANNELS, FIRST_CHANNEL
#import output/* | update/muon_product: emit

override BIAS: bool;
override BIAS_PITCH: u32; // 0, unless an adapter gives each row its own

@group(0) @binding(4) var<storage> bias: array<vec4f>; // of the whole matrix

fn epilogue(row: u32, quad_in_part: u32, sum: vec4f) {
    if row >= row_count() || quad_in_part >= CHANNELS / 4u { return; }
    let quad = FIRST_CHANNEL / 4u + quad_in_part;
    var value = sum;
    if BIAS { value += bias[row * BIAS_PITCH + quad]; }
    emit(row, quad, value);
}
