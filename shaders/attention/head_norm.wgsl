// The RMS norm of each query and key head, between the matmul that makes them and output/heads.wgsl. A thread per quad.
#import attention/heads: HEAD_QUADS, HEAD_SIZE, KV_HEADS, QUERY_HEADS
#import common/quad: LANES
#import common/step: flat_group, row_count
#import output/*: emit

override QUERY_EPS: f32;
override KEY_EPS: f32;
override HALF_SPLIT: bool; // the channels were reordered for RoPE, and the gains were not

const QUADS = (QUERY_HEADS + 2u * KV_HEADS) * HEAD_QUADS;
const GROUPS = (QUADS + 63u) / 64u;
const KEY_GAINS_AT = (HEAD_SIZE + 63u) / 64u * 64u;

@group(0) @binding(1) var<storage> x: array<vec4f>; // [rows, QUADS]
@group(0) @binding(2) var<storage> gains: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group) / GROUPS;
    let quad = flat_group(group) % GROUPS * 64u + thread;
    if row >= row_count() || quad >= QUADS { return; }
    let head = quad / HEAD_QUADS;
    var value = x[row * QUADS + quad];
    if head < QUERY_HEADS + KV_HEADS {
        var squares = 0.0;
        for (var i = 0u; i < HEAD_QUADS; i++) {
            let part = x[row * QUADS + head * HEAD_QUADS + i];
            squares += dot(part, part);
        }
        let is_key = head >= QUERY_HEADS;
        let channels = quad % HEAD_QUADS * 4u + LANES;
        let at = select(channels, channels / 2u + channels % 2u * (HEAD_SIZE / 2u), HALF_SPLIT) + select(0u, KEY_GAINS_AT, is_key);
        let scale = inverseSqrt(squares / f32(HEAD_SIZE) + select(QUERY_EPS, KEY_EPS, is_key));
        value *= scale * vec4(gains[at.x], gains[at.y], gains[at.z], gains[at.w]);
    }
    emit(row, quad, value);
}
