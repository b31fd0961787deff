// Integers of 8 bits, for blocks.wgsl.
#import weights/*: weights
#import weights/blocks: SIGN_BITS, Scales, load_scales

const LOAD_QUADS = 4u;

struct Load { bytes: vec4u, scales: Scales }

fn load(index: u32) -> Load { return Load(weights[index], load_scales(index)); }
fn levels(load: Load, quad: u32) -> u32 { return load.bytes[quad] ^ SIGN_BITS; }
