// The epilogue of Newton-Schulz's products: y = TIMES * product + PLUS * other + DIAGONAL * I.
#import common/quad: LANES

override OUT_QUADS: u32;
override TIMES: f32;
override PLUS: f32;
override DIAGONAL: f32;

@group(0) @binding(5) var<storage, read_write> y: array<vec4f>; // [rows, OUT_QUADS]
@group(0) @binding(6) var<storage> other: array<vec4f>;         // [rows, OUT_QUADS]

fn emit(row: u32, quad: u32, product: vec4f) {
    let at = row * OUT_QUADS + quad;
    var result = TIMES * product;
    if PLUS != 0.0 { result += PLUS * other[at]; }
    y[at] = result + select(vec4f(), vec4(DIAGONAL), 4u * quad + LANES == vec4(row));
}
