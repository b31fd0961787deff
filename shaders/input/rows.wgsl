// Reads a kernel's input. Whatever lies past the width is zero, and rows past the last repeat it.
override WIDTH: u32;
override SELECT: bool; // row r is the row that pick r names

const IN_QUADS = (WIDTH + 3u) / 4u;

@group(0) @binding(1) var<storage> x: array<vec4f>; // [rows, IN_QUADS]

fn start_of(row: u32) -> u32 {
    let last = min(row, row_count() - 1u);
    if SELECT { return picked_row(last) * IN_QUADS; }
    return last * IN_QUADS;
}

fn within_width(values: vec4f, quad: u32) -> vec4f {
    if WIDTH % 4u == 0u { return select(vec4f(), values, quad < IN_QUADS); }
    return select(vec4f(), values, 4u * quad + LANES < vec4(WIDTH));
}

fn raw_input(start: u32, quad: u32) -> vec4f {
    return within_width(x[start + min(quad, IN_QUADS - 1u)], quad);
}
