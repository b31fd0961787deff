// Where the product for a weight's gradient ends.
@group(0) @binding(5) var<storage, read_write> gradient: array<vec4f>; // [CHANNELS, 4 * CHUNKS]

fn finish(channel: u32, quad: u32, sum: vec4f) {
    gradient[channel * 4u * CHUNKS + quad] += sum;
}
