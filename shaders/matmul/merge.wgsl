// Adds up the shares of a split product and hands them to the epilogue. Their order is fixed, and so are the bits.
// A workgroup takes 16 quads of 4 rows.
override CHANNELS: u32;
override CHUNKS: u32;
override FIRST_CHANNEL: u32;
override RESULT_QUADS: u32;
override SPLITS: u32;

const GROUPS_IN_ROW = (RESULT_QUADS + 15u) / 16u;

@group(0) @binding(8) var<storage> shares: array<vec4f>; // [result_rows(), SPLITS, RESULT_QUADS]

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group) / GROUPS_IN_ROW * 4u + thread / 16u;
    let quad = flat_group(group) % GROUPS_IN_ROW * 16u + thread % 16u;
    if row >= result_rows() || quad >= RESULT_QUADS { return; }
    var sum = vec4f();
    for (var split = 0u; split < SPLITS; split++) { sum += shares[(row * SPLITS + split) * RESULT_QUADS + quad]; }
    finish(row, quad, sum);
}
