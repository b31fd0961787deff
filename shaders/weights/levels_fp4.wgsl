// Each nibble of nibbles.wgsl is an FP4 (E2M1) number, doubled: a sign, and m = 0…7 for 0, 1, 2, 3, 4, 6, 8 and 12.
// That is m + max(m − 4, 0) + 2·(m = 7), which fits in a nibble, so a word's eight magnitudes are worked out at once.
#import weights/*: Load
#import weights/blocks: EACH_BYTE, SIGN_BITS

const EACH_NIBBLE = 0x11111111u;

fn levels(load: Load, quad: u32) -> u32 {
    let eight = load.low[quad / 2u];
    let excess = eight & (((eight >> 2u) & EACH_NIBBLE) * 3u);
    let magnitudes = (eight & (7u * EACH_NIBBLE)) + excess + 2u * (excess & (excess >> 1u) & EACH_NIBBLE);
    let shift = quad % 2u * 4u;
    let negative = (eight >> (shift + 3u)) & EACH_BYTE;
    return ((((magnitudes >> shift) & (15u * EACH_BYTE)) | SIGN_BITS) ^ (negative * 255u)) + negative;
}
