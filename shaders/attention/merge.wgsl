// Joins the splits of row.wgsl. One workgroup per row and head, a thread per channel. An empty split has no weight.
@group(0) @binding(3) var<storage> parts: array<f32>;         // [rows, QUERY_HEADS, splits, (peak, total, HEAD_SIZE)]
@group(0) @binding(5) var<storage, read_write> y: array<f32>; // [rows, OUT_PITCH]

const PART = HEAD_SIZE + 2u;

@compute @workgroup_size(HEAD_SIZE)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) channel: u32) {
    let row = flat_group(group) / QUERY_HEADS;
    if row >= table.rows { return; }
    if row_of(row).tiled { return; }
    let start = flat_group(group) * table.splits * PART;
    let end = start + table.splits * PART;

    var peak = LOWEST;
    for (var part = start; part < end; part += PART) { peak = max(peak, parts[part]); }
    var total = 0.0;
    var sum = 0.0;
    for (var part = start; part < end; part += PART) {
        let fade = exp(parts[part] - peak);
        total += fade * parts[part + 1u];
        sum += fade * parts[part + 2u + channel];
    }
    y[row * OUT_PITCH + flat_group(group) % QUERY_HEADS * HEAD_SIZE + channel] = sum / total;
}
