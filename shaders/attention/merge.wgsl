// Joins the splits of row.wgsl. PIECES workgroups per lone row and head, a thread per channel. An empty split has no weight.
#import attention/heads: HEAD_SIZE, OUT_PITCH, QUERY_HEADS
#import attention/splits: split_count
#import common/step: LOWEST, flat_group, lone_row, table

override PIECES: u32;

@group(0) @binding(3) var<storage> partials: array<f32>;      // [lone rows, QUERY_HEADS, splits, (row_max, row_sum, HEAD_SIZE)]
@group(0) @binding(5) var<storage, read_write> y: array<f32>; // [rows, OUT_PITCH]

const THREADS = (HEAD_SIZE + PIECES - 1u) / PIECES;
const PARTIAL = HEAD_SIZE + 2u;
const BATCH = 8u; // splits that are loaded at once, since each trip to memory delays the whole step

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = flat_group(group) / PIECES; // counts through the heads of all lone rows
    let channel = flat_group(group) % PIECES * THREADS + thread;
    let lone = head / QUERY_HEADS;
    if lone >= table.lone_rows || channel >= HEAD_SIZE { return; }
    let row = lone_row(lone);

    var row_max = LOWEST;
    var sums = vec2f(); // These are the softmax's denominator and the channel's weighted sum.
    for (var first = 0u; first < split_count(); first += BATCH) {
        var loaded: array<vec3f, BATCH>;
        var new_max = row_max;
        /* unroll */ for (var i = 0u; i < BATCH; i++) {
            let at = (head * split_count() + min(first + i, split_count() - 1u)) * PARTIAL;
            loaded[i] = vec3(select(LOWEST, partials[at], first + i < split_count()), partials[at + 1u], partials[at + 2u + channel]);
            new_max = max(new_max, loaded[i].x);
        }
        sums *= exp2(row_max - new_max);
        row_max = new_max;
        /* unroll */ for (var i = 0u; i < BATCH; i++) { sums += loaded[i].yz * exp2(loaded[i].x - row_max); }
    }
    y[row * OUT_PITCH + head % QUERY_HEADS * HEAD_SIZE + channel] = sums.y / sums.x;
}
