// Many tiles of a matmul read each row, so its prologue is applied once, ahead of them. One workgroup per row.
// A prepare_*.wgsl stores the row in the type that the matmul multiplies.
#import common/reduce: THREADS
#import common/step: flat_group, row_count
#import common/subgroup_*: Thread
#import input/prepare_*: prepare_row

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    if flat_group(group) < row_count() { prepare_row(flat_group(group), thread); }
}
