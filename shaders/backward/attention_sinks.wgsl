// Each row's term of the sinks' gradient: −p delta, where p = exp2(sink − lse) is the sink's probability.
// One workgroup per row.
#import attention/heads: LOG2_E, QUERY_HEADS
#import common/step: flat_group, row_count

@group(0) @binding(1) var<storage> sinks: array<f32>;             // [QUERY_HEADS]
@group(0) @binding(4) var<storage> stats: array<vec2f>;           // [rows, QUERY_HEADS]: lse, delta
@group(0) @binding(5) var<storage, read_write> terms: array<f32>; // [rows, QUERY_HEADS padded to whole quads]

@compute @workgroup_size(64)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    for (var head = thread; head < QUERY_HEADS; head += 64u) {
        let found = stats[row * QUERY_HEADS + head];
        terms[row * ((QUERY_HEADS + 3u) / 4u * 4u) + head] = -exp2(sinks[head] * LOG2_E - found.x) * found.y;
    }
}
