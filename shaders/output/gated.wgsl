// y = activation(gate) * up, from channels that alternate gate, up.
#import common/activation: Activation, gated

override OUT_QUADS: u32;
override ACTIVATION: Activation;

@group(0) @binding(5) var<storage, read_write> y: array<vec2f>; // [rows, 2 * OUT_QUADS]

fn emit(row: u32, quad: u32, value: vec4f) {
    y[row * 2u * OUT_QUADS + quad] = gated(value.xzxz, value.ywyw, ACTIVATION).xy;
}

fn stored(row: u32, quad: u32) -> vec4f {
    let at = 2u * (row * OUT_QUADS + quad);
    return vec4(y[at], y[at + 1u]);
}
