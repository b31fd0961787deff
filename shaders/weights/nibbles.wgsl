// Codes of 2 to 6 bits, for blocks.wgsl: all the low nibbles or pairs of bits, then the higher bits. Byte b of a word holds
// element b of several quads, so a shift and a mask give a whole quad. A levels_*.wgsl says what a code stands for.
#import weights/*: weights
#import weights/blocks: EACH_BYTE, STORED_BITS, Scales, load_scales, word
#import weights/matrix: CHANNELS, CHUNKS

const LOAD_QUADS = 8u;
const LOW_BITS = select(2u, 4u, STORED_BITS >= 4u);
const HIGH_BITS = STORED_BITS - LOW_BITS;
const HIGH_AT = CHANNELS * CHUNKS / 2u * LOW_BITS; // in words

struct Load { low: vec4u, high: vec2u, scales: Scales }

fn load(index: u32) -> Load {
    var high = vec2u();
    /* unroll */ for (var i = 0u; i < HIGH_BITS; i++) { high[i] = word(HIGH_AT + HIGH_BITS * index + i); }
    if LOW_BITS == 2u { return Load(vec4(word(2u * index), word(2u * index + 1u), 0u, 0u), high, load_scales(2u * index)); }
    return Load(weights[index], high, load_scales(2u * index));
}

fn codes(load: Load, quad: u32) -> u32 {
    let low = (load.low[quad * LOW_BITS / 8u] >> (quad * LOW_BITS % 8u)) & (((1u << LOW_BITS) - 1u) * EACH_BYTE);
    let high = (load.high[quad * HIGH_BITS / 8u] >> (quad * HIGH_BITS % 8u)) & (((1u << HIGH_BITS) - 1u) * EACH_BYTE);
    return low | (high << LOW_BITS);
}
