// The input is two or three values side by side.
#import input/rows: IN_QUADS

override FIRST_QUADS: u32;
override SECOND_QUADS: u32;

const THIRD_QUADS = IN_QUADS - FIRST_QUADS - SECOND_QUADS;

@group(0) @binding(1) var<storage> first: array<vec4f>;
@group(0) @binding(9) var<storage> second: array<vec4f>;
@group(0) @binding(10) var<storage> third: array<vec4f>;

fn source(row: u32, quad: u32) -> vec4f {
    if quad < FIRST_QUADS { return first[row * FIRST_QUADS + quad]; }
    if quad < FIRST_QUADS + SECOND_QUADS { return second[row * SECOND_QUADS + quad - FIRST_QUADS]; }
    return third[row * THIRD_QUADS + quad - FIRST_QUADS - SECOND_QUADS];
}
