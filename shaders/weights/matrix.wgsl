// A weight matrix is [CHANNELS, CHUNKS] chunks of 16 weights. A decoder beside this file gives:
//   struct Chunk             a chunk as it is loaded
//   load(index) -> Chunk
//   widen(chunk) -> mat4x4f  its four quads, unscaled
//   scaling(chunk) -> vec2f  the scale, and the offset that is added after it
// and, if its weights are integers, integers(chunk) -> vec4u: the sixteen of them as bytes.
override CHANNELS: u32;
override CHUNKS: u32;
override OFFSET: bool; // the offset is not always zero
override FIRST_CHANNEL: u32; // a matrix past the binding limit comes in parts
override STAND_IN: bool; // for the matrix's gradient, activations stand in for it: a row of them for each token

// Tiles that overhang the matrix read its edge.
fn fetch(channel: u32, chunk: u32) -> Chunk {
    return load(min(channel, select(CHANNELS, row_count(), STAND_IN) - 1u) * CHUNKS + min(chunk, CHUNKS - 1u));
}

fn decode(chunk: Chunk) -> mat4x4f {
    let scaled = widen(chunk) * scaling(chunk).x;
    if !OFFSET { return scaled; }
    return scaled + outer(vec4(1.0), scaling(chunk).yyyy);
}
