// Each row's mean and inverse deviation, for the gradients of a norm. One workgroup per row.
@group(0) @binding(4) var<storage, read_write> moments: array<vec2f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    let measured = measure(row, thread);
    if thread.index == 0u { moments[row] = vec2(measured.mean.x, measured.scale.x); }
}
