// Stores the value, after any of these.
#import common/activation: Activation, activate, activation_slope, gated

override OUT_QUADS: u32;
override FACTOR: f32;
override ACTIVATION: Activation; // of the value, unless SLOPE or OTHER_IS_GATE gives it to `other`
override SLOPE: bool;            // value * activation′(other)
override OTHER_IS_GATE: bool;    // activation(other) * value
override OTHER_IS_UP: bool;      // activation(value) * other
override RESIDUAL: bool;         // value + other
override ADD_TO_Y: bool;

@group(0) @binding(5) var<storage, read_write> y: array<vec4f>; // [rows, OUT_QUADS]
@group(0) @binding(6) var<storage> other: array<vec4f>;         // [rows, OUT_QUADS]

fn emit(row: u32, quad: u32, value: vec4f) {
    let at = row * OUT_QUADS + quad;
    var result = value * FACTOR;
    if SLOPE {
        result *= activation_slope(other[at], ACTIVATION);
    } else if OTHER_IS_GATE {
        result = gated(other[at], result, ACTIVATION);
    } else if OTHER_IS_UP {
        result = gated(result, other[at], ACTIVATION);
    } else {
        result = activate(result, ACTIVATION);
    }
    if RESIDUAL { result += other[at]; }
    if ADD_TO_Y { result += y[at]; }
    y[at] = result;
}

fn stored(row: u32, quad: u32) -> vec4f { return y[row * OUT_QUADS + quad]; }
