// Reads a kernel's input. Whatever lies past the width is zero, and rows past the last repeat it.
// A from_*.wgsl gives `source(row, quad)`.
#import common/quad: LANES
#import common/step: picked_row, row_count
#import input/from_*: source

override WIDTH: u32;
override SELECT: bool; // row r is the row that pick r names
override BATCH: u32;   // rows that a workgroup takes together

const IN_QUADS = (WIDTH + 3u) / 4u;

fn source_row(row: u32) -> u32 {
    let last = min(row, row_count() - 1u);
    if SELECT { return picked_row(last); }
    return last;
}

fn within_width(values: vec4f, quad: u32) -> vec4f {
    if WIDTH % 4u == 0u { return select(vec4f(), values, quad < IN_QUADS); }
    return select(vec4f(), values, 4u * quad + LANES < vec4(WIDTH));
}

fn raw_input(row: u32, quad: u32) -> vec4f {
    return within_width(source(source_row(row), min(quad, IN_QUADS - 1u)), quad);
}
