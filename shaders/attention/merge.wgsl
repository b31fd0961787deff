// Joins the splits of row.wgsl. One workgroup per lone row and head, a thread per channel. An empty split has no weight.
@group(0) @binding(3) var<storage> parts: array<f32>;         // [lone rows, QUERY_HEADS, splits, (peak, total, HEAD_SIZE)]
@group(0) @binding(5) var<storage, read_write> y: array<f32>; // [rows, OUT_PITCH]

const PART = HEAD_SIZE + 2u;

@compute @workgroup_size(HEAD_SIZE)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) channel: u32) {
    let lone = flat_group(group) / QUERY_HEADS;
    if lone >= table.lone_rows { return; }
    let start = flat_group(group) * table.splits * PART;
    let end = start + table.splits * PART;

    // One pass, since each trip to memory delays the whole step.
    var peak = LOWEST;
    var sums = vec2f(); // the total, and the channel
    for (var part = start; part < end; part += PART) {
        let new_peak = max(peak, parts[part]);
        sums = sums * exp(peak - new_peak) + vec2(parts[part + 1u], parts[part + 2u + channel]) * exp(parts[part] - new_peak);
        peak = new_peak;
    }
    y[lone_row(lone) * OUT_PITCH + flat_group(group) % QUERY_HEADS * HEAD_SIZE + channel] = sums.y / sums.x;
}
