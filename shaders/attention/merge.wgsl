// Joins the splits of row.wgsl. One workgroup per lone row and head, a thread per channel. An empty split has no weight.
@group(0) @binding(3) var<storage> partials: array<f32>;      // [lone rows, QUERY_HEADS, splits, (row_max, row_sum, HEAD_SIZE)]
@group(0) @binding(5) var<storage, read_write> y: array<f32>; // [rows, OUT_PITCH]

const PARTIAL = HEAD_SIZE + 2u;
const BATCH = 8u; // splits that are loaded at once, since each trip to memory delays the whole step

@compute @workgroup_size(HEAD_SIZE)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) channel: u32) {
    let lone = flat_group(group) / QUERY_HEADS;
    if lone >= table.lone_rows { return; }
    let row = lone_row(lone);

    var row_max = LOWEST;
    var sums = vec2f(); // of p, and of the channel
    for (var first = 0u; first < table.splits; first += BATCH) {
        var loaded: array<vec3f, BATCH>;
        var new_max = row_max;
        /* unroll */ for (var i = 0u; i < BATCH; i++) {
            let at = (flat_group(group) * table.splits + min(first + i, table.splits - 1u)) * PARTIAL;
            loaded[i] = vec3(select(LOWEST, partials[at], first + i < table.splits), partials[at + 1u], partials[at + 2u + channel]);
            new_max = max(new_max, loaded[i].x);
        }
        sums *= exp2(row_max - new_max);
        row_max = new_max;
        /* unroll */ for (var i = 0u; i < BATCH; i++) { sums += loaded[i].yz * exp2(loaded[i].x - row_max); }
    }
    y[row * OUT_PITCH + flat_group(group) % QUERY_HEADS * HEAD_SIZE + channel] = sums.y / sums.x;
}
