// As bias.wgsl for a matrix that has none. It leaves a binding for input/from_residual.wgsl.
#import common/step: row_count
#import output/*: emit
#import weights/matrix: CHANNELS, FIRST_CHANNEL

fn epilogue(row: u32, quad_in_part: u32, sum: vec4f) {
    if row < row_count() && quad_in_part < CHANNELS / 4u { emit(row, FIRST_CHANNEL / 4u + quad_in_part, sum); }
}
