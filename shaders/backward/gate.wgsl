// dgate = dy * up * s * (1 + gate * (1 − s)), where s = sigmoid(gate). One workgroup per row.
@group(0) @binding(2) var<storage> gate: array<vec4f>;
@group(0) @binding(3) var<storage> up: array<vec4f>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    for (var quad = thread; quad < IN_QUADS; quad += 128u) {
        let at = row * IN_QUADS + quad;
        emit(row, quad, x[at] * up[at] * sigmoid(gate[at]) * (1.0 + gate[at] * sigmoid(-gate[at])));
    }
}
