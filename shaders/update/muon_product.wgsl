// The epilogue of Newton-Schulz's products: y = TIMES * product + PLUS * other.
override OUT_QUADS: u32;
override TIMES: f32;
override PLUS: f32;

@group(0) @binding(5) var<storage, read_write> y: array<vec4f>; // [rows, OUT_QUADS]
@group(0) @binding(6) var<storage> other: array<vec4f>;         // [rows, OUT_QUADS]

fn emit(row: u32, quad: u32, product: vec4f) {
    let at = row * OUT_QUADS + quad;
    var result = TIMES * product;
    if PLUS != 0.0 { result += PLUS * other[at]; }
    y[at] = result;
}
