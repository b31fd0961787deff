// The weights that an optimizer writes.
#import common/quad: pack_halves

override F16_COPY: bool; // the matrix units read a copy, which halves their trips to memory

@group(0) @binding(3) var<storage, read_write> weights: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> f16_copy: array<vec2u>;

fn store_weights(quad: u32, values: vec4f) {
    weights[quad] = values;
    if F16_COPY { f16_copy[quad] = pack_halves(values); }
}
