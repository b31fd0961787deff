// dW += dYᵀ X, for the channels of one part of W.
const LEFT_ACROSS = true;
const RIGHT_ACROSS = true;
const LEFT_FIRST_CHUNK = FIRST_CHANNEL / 16u;
const LEFT_CHUNKS = (CHANNELS + 15u) / 16u;
const RESULT_WIDTH = 16u * CHUNKS;

@group(0) @binding(5) var<storage, read_write> gradient: array<vec4f>; // [CHANNELS, 4 * CHUNKS]

fn result_rows() -> u32 { return CHANNELS; }
fn depth() -> u32 { return (row_count() + 15u) / 16u; }

fn finish(channel: u32, quad: u32, sum: vec4f) {
    if channel < CHANNELS && quad < 4u * CHUNKS { gradient[channel * 4u * CHUNKS + quad] += sum; }
}
