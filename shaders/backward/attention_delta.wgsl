// delta = dy·y for each head, stored beside the head's log-sum-exp.
#import attention/*: OWN_QUADS, THREADS
#import attention/heads: QUERY_HEADS
#import attention/narrow: Quads, head_of, narrow, own_quad
#import attention/tensors: DY, quad_at, within_head

override NARROWS: bool; // The kernel also stores dy as f16.

@group(0) @binding(1) var<storage> dy: array<f32>;                  // [rows, OUT_PITCH]
@group(0) @binding(2) var<storage> y: array<f32>;                   // [rows, OUT_PITCH]
@group(0) @binding(3) var<storage> lse: array<f32>;                 // [rows, QUERY_HEADS]
@group(0) @binding(4) var<storage, read_write> stats: array<vec2f>; // [rows, QUERY_HEADS]: lse, delta

var<workgroup> sums: array<f32, THREADS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = head_of(group, thread);
    var dy_quads: Quads;
    var y_quads: Quads;
    /* unroll */ for (var i = 0u; i < OWN_QUADS; i++) {
        let at = quad_at(DY, head.row, head.index, own_quad(i, thread));
        dy_quads[i] = select(vec4f(), vec4(dy[at.x], dy[at.y], dy[at.z], dy[at.w]), within_head(own_quad(i, thread)));
        y_quads[i] = vec4(y[at.x], y[at.y], y[at.z], y[at.w]);
    }
    // dp − delta nearly cancels, so both must come from the same rounded dy.
    if NARROWS { narrow(&dy_quads, DY, head, thread); }

    var delta = 0.0;
    /* unroll */ for (var i = 0u; i < OWN_QUADS; i++) { delta += dot(dy_quads[i], y_quads[i]); }
    sums[thread] = delta;
    workgroupBarrier();
    if head.present && thread % 8u == 0u {
        for (var i = 1u; i < 8u; i++) { delta += sums[thread + i]; }
        let at = head.row * QUERY_HEADS + head.index;
        stats[at] = vec2(lse[at], delta);
    }
}
