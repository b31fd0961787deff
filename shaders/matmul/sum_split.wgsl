// A share of a sum waits in memory for merge.wgsl.
@group(0) @binding(8) var<storage, read_write> shares: array<vec4f>; // [result_rows(), SPLITS, RESULT_QUADS]

fn deliver(group: vec3u, row: u32, quad: u32, sum: vec4f) {
    if row < result_rows() && quad < RESULT_QUADS { shares[(row * SPLITS + flat_group(group) % SPLITS) * RESULT_QUADS + quad] = sum; }
}
