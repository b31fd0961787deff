// The RMS norm of each head, between the matmul that makes the heads and output/heads.wgsl. A thread per quad.
// It also puts RoPE's pairs side by side.
#import attention/heads: HEAD_QUADS, HEAD_SIZE, KV_HEADS, QUERY_HEADS
#import attention/pairs: channels_of
#import common/quad: LANES
#import common/step: flat_group, row_count
#import output/*: emit

override IN_HEADS: u32;  // If the matmul makes no value heads, the values start as the keys do.
override OUT_HEADS: u32; // An op that reads another's cache has only its query heads.
override QUERY_EPS: f32;
override KEY_EPS: f32;
override VALUE_EPS: f32;
override NORMS_VALUES: bool; // Their norm has no gain.
override GAIN_OFFSET: f32;

const GROUPS = (OUT_HEADS * HEAD_QUADS + 63u) / 64u;
const KEY_GAINS_AT = (HEAD_SIZE + 63u) / 64u * 64u;

@group(0) @binding(1) var<storage> x: array<vec4f>; // [rows, IN_HEADS, HEAD_QUADS]
@group(0) @binding(2) var<storage> gains: array<f32>;

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group) / GROUPS;
    let quad = flat_group(group) % GROUPS * 64u + thread;
    let head = quad / HEAD_QUADS;
    if row >= row_count() || head >= OUT_HEADS { return; }
    let is_key = head >= QUERY_HEADS;
    let is_value = head >= QUERY_HEADS + KV_HEADS;
    let head_at = (row * IN_HEADS + select(head, head - KV_HEADS, head >= IN_HEADS)) * HEAD_QUADS;
    let pair = quad % HEAD_QUADS * 2u;
    let channels = select(vec4(channels_of(pair), channels_of(pair + 1u)), 2u * pair + LANES, is_value);

    var value: vec4f;
    /* unroll */ for (var i = 0u; i < 4u; i++) { value[i] = x[head_at + channels[i] / 4u][channels[i] % 4u]; }
    if NORMS_VALUES || !is_value {
        var squares = 0.0;
        for (var i = 0u; i < HEAD_QUADS; i++) { squares += dot(x[head_at + i], x[head_at + i]); }
        value *= inverseSqrt(squares / f32(HEAD_SIZE) + select(select(QUERY_EPS, KEY_EPS, is_key), VALUE_EPS, is_value));
    }
    if !is_value {
        let at = channels + select(0u, KEY_GAINS_AT, is_key);
        value *= GAIN_OFFSET + vec4(gains[at.x], gains[at.y], gains[at.z], gains[at.w]);
    }
    emit(row, quad, value);
}
