// A weight matrix is [CHANNELS, LOADS] loads. A load is the neighbouring weights that one thread reads at once, 16 bytes
// in most types. A decoder beside this file gives:
//   const LOAD_QUADS                the quads of weights in a load
//   struct Load                     a load as it is stored
//   load(index) -> Load             no arithmetic on what it reads, so that a prefetch never waits for memory
//   widen(load, quad) -> vec4f      one of its quads, unscaled
//   scaling(load, quad) -> vec2f    the scale, and the offset that is added after it
#import common/step: row_count
#import weights/*: LOAD_QUADS, Load, load, scaling, widen

override CHANNELS: u32;
override CHUNKS: u32;          // of 16 weights, in a row with its padding
override OFFSET: bool;         // the offset is not always zero
override FIRST_CHANNEL: u32;   // a matrix past the binding limit comes in parts
override X_CHUNKS: u32; // if not 0, the activations X take the place of the matrix, with a row this long for each token

const RIGHT_IS_X = X_CHUNKS > 0u;
const LOADS = 4u * select(CHUNKS, X_CHUNKS, RIGHT_IS_X) / LOAD_QUADS;

// Tiles that overhang the matrix read its edge.
fn fetch(channel: u32, index: u32) -> Load {
    return load(min(channel, select(CHANNELS, row_count(), RIGHT_IS_X) - 1u) * LOADS + min(index, LOADS - 1u));
}

fn decode(load: Load, quad: u32) -> vec4f {
    let scaled = widen(load, quad) * scaling(load, quad).x;
    if !OFFSET { return scaled; }
    return scaled + scaling(load, quad).y;
}
