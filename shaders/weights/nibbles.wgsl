// Integers of 4 to 6 bits, for blocks.wgsl: all the low nibbles, then the higher bits. Byte b of a word holds element b
// of several quads, so a shift and a mask give a whole quad.
#import weights/*: weights
#import weights/blocks: BITS, EACH_BYTE, Scales, load_scales, word
#import weights/matrix: CHANNELS, CHUNKS

const LOAD_QUADS = 8u;
const HIGH_BITS = BITS - 4u;
const HIGH_AT = 2u * CHANNELS * CHUNKS; // in words

struct Load { low: vec4u, high: vec2u, scales: Scales }

fn load(index: u32) -> Load {
    var high = vec2u();
    /* unroll */ for (var i = 0u; i < HIGH_BITS; i++) { high[i] = word(HIGH_AT + HIGH_BITS * index + i); }
    return Load(weights[index], high, load_scales(2u * index));
}

fn levels(load: Load, quad: u32) -> u32 {
    let low = (load.low[quad / 2u] >> (quad % 2u * 4u)) & (15u * EACH_BYTE);
    let high = (load.high[quad * HIGH_BITS / 8u] >> (quad * HIGH_BITS % 8u)) & (((1u << HIGH_BITS) - 1u) * EACH_BYTE);
    return low | (high << 4u);
}
