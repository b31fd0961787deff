// Feeds q, k and v to output/heads.wgsl where no single matmul makes them. One workgroup per row.
@group(0) @binding(1) var<storage> q: array<f32>;
@group(0) @binding(2) var<storage> k: array<f32>;
@group(0) @binding(3) var<storage> v: array<f32>;

fn element(row: u32, head: u32, channel: u32) -> f32 {
    if channel >= HEAD_SIZE { return 0.0; }
    if head < QUERY_HEADS { return q[row * OUT_PITCH + head * HEAD_SIZE + channel]; }
    let at = row * KV_PITCH + (head - QUERY_HEADS) % KV_HEADS * HEAD_SIZE + channel;
    if head < QUERY_HEADS + KV_HEADS { return k[at]; }
    return v[at];
}

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    for (var quad = thread; quad < (QUERY_HEADS + 2u * KV_HEADS) * HEAD_QUADS; quad += 128u) {
        var value: vec4f;
        for (var i = 0u; i < 4u; i++) { value[i] = element(row, quad / HEAD_QUADS, quad % HEAD_QUADS * 4u + i); }
        emit(row, quad, value);
    }
}
