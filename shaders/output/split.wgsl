// Stores the channels of a joined matrix as the two or three values that they belong to.
override FIRST_OUT_QUADS: u32;
override SECOND_OUT_QUADS: u32;
override THIRD_OUT_QUADS: u32;

@group(0) @binding(5) var<storage, read_write> first_y: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> second_y: array<vec4f>;
@group(0) @binding(7) var<storage, read_write> third_y: array<vec4f>;

fn emit(row: u32, quad: u32, value: vec4f) {
    if quad < FIRST_OUT_QUADS {
        first_y[row * FIRST_OUT_QUADS + quad] = value;
    } else if quad < FIRST_OUT_QUADS + SECOND_OUT_QUADS {
        second_y[row * SECOND_OUT_QUADS + quad - FIRST_OUT_QUADS] = value;
    } else {
        third_y[row * THIRD_OUT_QUADS + quad - FIRST_OUT_QUADS - SECOND_OUT_QUADS] = value;
    }
}
