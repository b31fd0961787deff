// Applies RoPE to q and k, and stores q, k and v as f16 for training on the matrix units.
#import attention/*: OWN_QUADS, THREADS
#import attention/heads: QUERY_SCALE
#import attention/narrow: Quads, head_of, narrow, own_quad
#import attention/qkv: qkv_quad
#import attention/rope: rotate, temperature_at
#import attention/tensors: K, Q, V
#import common/step: row_of

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = head_of(group, thread);
    let position = row_of(head.row).position;
    var quads: Quads;
    /* unroll */ for (var i = 0u; i < OWN_QUADS; i++) {
        let quad = own_quad(i, thread);
        var value = qkv_quad(head.row, head.index, quad);
        if head.index < V { value = rotate(value, position, quad); }
        quads[i] = value * select(1.0, QUERY_SCALE * temperature_at(position), head.index < K);
    }
    narrow(&quads, Q, head, thread);
}
