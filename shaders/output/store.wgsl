// Stores the value, after any of these.
#import common/activation: activate, activation_slope

override OUT_QUADS: u32;
override FACTOR: f32;
override ACTIVATION: vec2f;
override SLOPE: vec2f;     // times the slope of this activation at `other`
override RESIDUAL: bool;   // plus other
override ADD_TO_Y: bool;

@group(0) @binding(5) var<storage, read_write> y: array<vec4f>; // [rows, OUT_QUADS]
@group(0) @binding(6) var<storage> other: array<vec4f>;         // [rows, OUT_QUADS]

fn emit(row: u32, quad: u32, value: vec4f) {
    let at = row * OUT_QUADS + quad;
    var result = activate(value * FACTOR, ACTIVATION);
    if SLOPE.x != 0.0 { result *= activation_slope(other[at], SLOPE); }
    if RESIDUAL { result += other[at]; }
    if ADD_TO_Y { result += y[at]; }
    y[at] = result;
}

fn stored(row: u32, quad: u32) -> vec4f { return y[row * OUT_QUADS + quad]; }
