// The input is a slice of x, x padded with zeros, x with each column repeated, the sums of its heads,
// or its heads at another pitch.
#import input/rows: WIDTH

override X_COLUMNS: u32;
override SKIPPED: u32; // columns of x before the slice
override PADDING: u32; // zeros before x
override REPEATS: u32; // channels that one column of x fills
override SUMMED: u32;  // columns of x that one channel adds up
override X_HEAD_PITCH: u32;
override NEW_HEAD_PITCH: u32;

@group(0) @binding(1) var<storage> x: array<f32>; // [rows, X_COLUMNS in whole quads]

fn mapped(row: u32, channel: u32) -> f32 {
    let moved = channel / NEW_HEAD_PITCH * X_HEAD_PITCH + channel % NEW_HEAD_PITCH;
    let first = SKIPPED + (moved - PADDING) / REPEATS * SUMMED;
    if channel < PADDING || channel >= WIDTH || first >= X_COLUMNS { return 0.0; }
    var sum = 0.0;
    for (var i = 0u; i < SUMMED; i++) { sum += x[row * ((X_COLUMNS + 3u) / 4u * 4u) + first + i]; }
    return sum;
}

fn source(row: u32, quad: u32) -> vec4f {
    return vec4(mapped(row, 4u * quad), mapped(row, 4u * quad + 1u), mapped(row, 4u * quad + 2u), mapped(row, 4u * quad + 3u));
}
