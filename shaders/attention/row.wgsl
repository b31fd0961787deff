// Flash attention for decoding. A workgroup takes one row, up to four query heads that share their keys, and one
// split of those keys. It walks them in blocks: first a thread per key, then a thread per quad of a page's column.
override HEADS: u32; // query heads in a workgroup, one in each lane

const BUNDLES = (GROUP + HEADS - 1u) / HEADS;
const SLICES = THREADS / PAGE;
const OWNED = (HEAD_QUADS + SLICES - 1u) / SLICES;

@group(0) @binding(1) var<storage> queries: array<vec4f>; // [rows, QUERY_HEADS, HEAD_QUADS]
@group(0) @binding(2) var<storage> cache: array<Cached>;
@group(0) @binding(3) var<storage, read_write> parts: array<f32>; // [lone rows, QUERY_HEADS, splits, HEAD_SIZE + 2]
@group(0) @binding(5) var<storage, read_write> y: array<f32>;     // [rows, OUT_PITCH]

var<workgroup> query: array<vec4f, HEADS * HEAD_QUADS>;
var<workgroup> cells: array<u32, THREADS>;
var<workgroup> shares: array<vec4f, THREADS>;
var<workgroup> gathered: array<vec4f, OWNED * THREADS>; // [quad, PAGE]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let bundle = flat_group(group) % BUNDLES;
    let kv_head = flat_group(group) / BUNDLES % KV_HEADS;
    let split = flat_group(group) / (BUNDLES * KV_HEADS) % table.splits;
    let lone = flat_group(group) / (BUNDLES * KV_HEADS) / table.splits;
    if lone >= table.lone_rows { return; }
    let row = lone_row(lone);
    let place = row_of(row);

    let first_head = kv_head * GROUP + bundle * HEADS;
    let heads = min(HEADS, GROUP - bundle * HEADS);
    for (var i = thread.index; i < HEADS * HEAD_QUADS; i += THREADS) {
        query[i] = queries[(row * QUERY_HEADS + first_head) * HEAD_QUADS + i % (heads * HEAD_QUADS)];
    }
    workgroupBarrier();

    let keys_in_split = (place.position / (table.splits * THREADS) + 1u) * THREADS;
    let end = min(place.position + 1u, (split + 1u) * keys_in_split);
    var peak = vec4(LOWEST);
    var total = vec4f();
    var mixed: array<vec4f, HEADS * OWNED>;
    for (var block = split * keys_in_split; block < end; block += THREADS) {
        // Keys past the end read the last one and get no share. A stale cell could hold NaN.
        let present = block + thread.index < end;
        let cell = cell_of(place, min(block + thread.index, end - 1u));
        var score = vec4f();
        for (var quad = 0u; quad < HEAD_QUADS; quad++) {
            let key = from_cache(cache[cache_index(cell, kv_head * HEAD_QUADS + quad)]);
            for (var h = 0u; h < HEADS; h++) { score[h] += dot(query[h * HEAD_QUADS + quad], key); }
        }
        let new_peak = max(peak, workgroup_max(score, thread));
        let fade = exp(peak - new_peak);
        let share = select(vec4f(), exp(score - new_peak), present);
        peak = new_peak;
        total = total * fade + share;
        cells[thread.index] = cell;
        shares[thread.index] = share;
        workgroupBarrier();

        for (var i = 0u; i < HEADS * OWNED; i++) { mixed[i] *= fade[i / OWNED]; }
        for (var page = 0u; page < SLICES; page++) {
            let key = page * PAGE + thread.index % PAGE;
            for (var o = 0u; o < OWNED; o++) {
                let quad = min(o * SLICES + thread.index / PAGE, HEAD_QUADS - 1u);
                let value = from_cache(cache[cache_index(cells[key], VALUES_AT + kv_head * HEAD_QUADS + quad)]);
                for (var h = 0u; h < HEADS; h++) { mixed[h * OWNED + o] += shares[key][h] * value; }
            }
        }
    }
    total = workgroup_sum(total, thread);

    for (var h = 0u; h < HEADS; h++) {
        for (var o = 0u; o < OWNED; o++) { gathered[o * THREADS + thread.index] = mixed[h * OWNED + o]; }
        workgroupBarrier();
        if h < heads { write_head(lone, row, first_head + h, split, peak[h], total[h], thread.index); }
        workgroupBarrier();
    }
}

// With one split the result is final. Otherwise merge.wgsl finishes it.
fn write_head(lone: u32, row: u32, head: u32, split: u32, peak: f32, total: f32, thread: u32) {
    let part = ((lone * QUERY_HEADS + head) * table.splits + split) * (HEAD_SIZE + 2u);
    for (var channel = thread; channel < HEAD_SIZE; channel += THREADS) {
        var sum = 0.0;
        for (var key = 0u; key < PAGE; key++) { sum += gathered[channel / 4u * PAGE + (key + thread / 4u) % PAGE][channel % 4u]; }
        if table.splits == 1u {
            y[row * OUT_PITCH + head * HEAD_SIZE + channel] = sum / total;
        } else {
            parts[part + 2u + channel] = sum;
        }
    }
    if table.splits > 1u && thread == 0u {
        parts[part] = peak;
        parts[part + 1u] = total;
    }
}
