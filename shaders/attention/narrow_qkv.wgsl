// Applies RoPE to q and k, and stores q, k and v as f16 for training on the matrix units.
#import attention/*: OWN_QUADS, THREADS
#import attention/heads: HEAD_QUADS, QUERY_SCALE, rotate
#import attention/narrow: Quads, head_of, narrow, own_quad
#import attention/qkv: qkv_quad
#import attention/tensors: K, Q, V
#import common/step: row_of

override ROPE: bool;

@group(0) @binding(7) var<storage> rope_table: array<vec4f>; // [positions, HEAD_QUADS]: cos, sin, cos, sin

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = head_of(group, thread);
    let table_at = row_of(head.row).position * HEAD_QUADS;
    var quads: Quads;
    /* unroll */ for (var i = 0u; i < OWN_QUADS; i++) {
        let quad = own_quad(i, thread);
        var value = qkv_quad(head.row, head.index, quad);
        if ROPE && head.index < V { value = rotate(value, rope_table[table_at + min(quad, HEAD_QUADS - 1u)]); }
        quads[i] = value * select(1.0, QUERY_SCALE, head.index < K);
    }
    narrow(&quads, Q, head, thread);
}
