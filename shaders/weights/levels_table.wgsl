// Each nibble of nibbles.wgsl picks one of 16 levels. WGSL cannot shuffle bytes, so each of a nibble's bits in turn halves
// the candidates, for four weights at once.
#import weights/*: Load
#import weights/blocks: EACH_BYTE
#import weights/nibbles: codes

override TABLE_0: u32; // four levels each
override TABLE_1: u32;
override TABLE_2: u32;
override TABLE_3: u32;

fn either(zero: u32, one: u32, bits: u32) -> u32 { return zero ^ ((zero ^ one) & ((bits & EACH_BYTE) * 255u)); }

// A difference may wrap around, but each byte of its sum is a level again.
fn one_of_four(table: u32, code: u32) -> u32 {
    let level = unpack4xU8(table);
    let pairs = level.xz * EACH_BYTE + (level.yw - level.xz) * (code & EACH_BYTE);
    return either(pairs.x, pairs.y, code >> 1u);
}

fn levels(load: Load, quad: u32) -> u32 {
    let code = codes(load, quad);
    let low = either(one_of_four(TABLE_0, code), one_of_four(TABLE_1, code), code >> 2u);
    let high = either(one_of_four(TABLE_2, code), one_of_four(TABLE_3, code), code >> 2u);
    return either(low, high, code >> 3u);
}
