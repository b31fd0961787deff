// f16 or bf16. Neither needs a device feature.
#import common/quad: unpack_halves

override BRAIN_FLOAT: bool;

const LOAD_QUADS = 2u;

alias Load = vec4u;

@group(0) @binding(3) var<storage> weights: array<Load>;

fn load(index: u32) -> Load { return weights[index]; }
fn scaling(load: Load, quad: u32) -> vec2f { return vec2(1.0, 0.0); }
fn words_of(load: Load, quad: u32) -> vec2u { return select(load.xy, load.zw, quad == 1u); }

fn widen(load: Load, quad: u32) -> vec4f {
    let words = words_of(load, quad);
    if BRAIN_FLOAT {
        return bitcast<vec4f>(vec4(words.x << 16u, words.x & 0xffff0000u, words.y << 16u, words.y & 0xffff0000u));
    }
    return unpack_halves(words);
}
