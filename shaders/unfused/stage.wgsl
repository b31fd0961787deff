// Feeds q, k and v to output/heads.wgsl where no single matmul does. One workgroup per row.
#import attention/heads: HEAD_QUADS
#import attention/qkv: qkv_quad
#import common/step: flat_group, row_count
#import output/*: emit

override OUT_HEADS: u32; // An op that reads another's cache has only its query heads.

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    for (var quad = thread; quad < OUT_HEADS * HEAD_QUADS; quad += 128u) {
        emit(row, quad, qkv_quad(row, quad / HEAD_QUADS, quad % HEAD_QUADS));
    }
}
