// Feeds gate and up to output/gated.wgsl where no single matmul makes them. One workgroup per row.
@group(0) @binding(1) var<storage> gate: array<vec2f>;
@group(0) @binding(2) var<storage> up: array<vec2f>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    for (var pair = thread; pair < 2u * OUT_QUADS; pair += 128u) {
        let at = row * 2u * OUT_QUADS + pair;
        emit(row, pair, vec4(gate[at], up[at]).xzyw);
    }
}
