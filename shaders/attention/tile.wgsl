// Flash attention for prefill and training. A workgroup takes one head of a tile's rows.
// A thread keeps four of those rows, first against a few keys and then for a few quads of the result. Needs tiles.wgsl.
const KEYS = 32u;
const OWN_KEYS = KEYS / ACROSS;

@group(0) @binding(1) var<storage> queries: array<vec4f>; // [rows, QUERY_HEADS, HEAD_QUADS]
@group(0) @binding(2) var<storage> cache: array<Cached>;
@group(0) @binding(4) var<storage, read_write> log_totals: array<f32>; // [rows, QUERY_HEADS], kept for the gradient

var<workgroup> query: array<mat4x4f, DOWN * HEAD_QUADS>; // a column for each row
var<workgroup> staged: array<vec4f, KEYS * PITCH>;       // a block's keys, then its values
var<workgroup> shares: array<vec4f, DOWN * KEYS>;
var<workgroup> exchange: array<vec4f, THREADS>;

// Keys past the end read the last one, since a stale cell could hold NaN.
fn stage(last: Row, block: u32, first_quad: u32, thread: u32) {
    let key = thread % KEYS;
    let cell = cell_of(last, min(block + key, last.position));
    for (var quad = thread / KEYS; quad < HEAD_QUADS; quad += THREADS / KEYS) {
        staged[key * PITCH + quad] = from_cache(cache[cache_index(cell, first_quad + quad)]);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let head = flat_group(group) % QUERY_HEADS;
    if flat_group(group) / QUERY_HEADS >= table.tiles { return; }
    // Later tiles have more keys, so they start first.
    let tile = tile_of(table.tiles - 1u - flat_group(group) / QUERY_HEADS, thread);
    let last = row_of(tile.last);
    let rows = tile.rows;
    let down = thread / ACROSS;
    let across = thread % ACROSS;
    let positions = last.position - (tile.last - rows);

    for (var quad = across; quad < HEAD_QUADS; quad += ACROSS) {
        let at = (rows * QUERY_HEADS + head) * HEAD_QUADS + quad;
        query[down * HEAD_QUADS + quad] = mat4x4(queries[at.x], queries[at.y], queries[at.z], queries[at.w]);
    }

    var peak = vec4(LOWEST);
    var total = vec4f();
    var mixed: array<mat4x4f, OWN_QUADS>;
    for (var block = 0u; block <= last.position; block += KEYS) {
        stage(last, block, head / GROUP * HEAD_QUADS, thread);
        workgroupBarrier();
        var scores = array<vec4f, OWN_KEYS>();
        for (var quad = 0u; quad < HEAD_QUADS; quad++) {
            let four = query[down * HEAD_QUADS + quad];
            for (var k = 0u; k < OWN_KEYS; k++) { scores[k] += staged[(k * ACROSS + across) * PITCH + quad] * four; }
        }
        var new_peak = peak;
        for (var k = 0u; k < OWN_KEYS; k++) {
            scores[k] = select(vec4(LOWEST), scores[k], vec4(block + k * ACROSS + across) <= positions);
            new_peak = max(new_peak, scores[k]);
        }
        exchange[thread] = new_peak;
        workgroupBarrier();

        stage(last, block, VALUES_AT + head / GROUP * HEAD_QUADS, thread);
        for (var i = 0u; i < ACROSS; i++) { new_peak = max(new_peak, exchange[down * ACROSS + i]); }
        let fade = exp(peak - new_peak);
        peak = new_peak;
        total *= fade;
        for (var k = 0u; k < OWN_KEYS; k++) {
            let share = exp(scores[k] - peak);
            shares[down * KEYS + k * ACROSS + across] = share;
            total += share;
        }
        workgroupBarrier();

        for (var o = 0u; o < OWN_QUADS; o++) {
            let quad = min(o * ACROSS + across, HEAD_QUADS - 1u);
            var sum = scale_rows(mixed[o], fade);
            for (var key = 0u; key < KEYS; key++) { sum += outer(shares[down * KEYS + key], staged[key * PITCH + quad]); }
            mixed[o] = sum;
        }
        workgroupBarrier();
    }

    exchange[thread] = total;
    workgroupBarrier();
    total = vec4f();
    for (var i = 0u; i < ACROSS; i++) { total += exchange[down * ACROSS + i]; }
    for (var o = 0u; o < OWN_QUADS; o++) { write_quad(tile, OUT_PITCH, head, o * ACROSS + across, scale_rows(mixed[o], 1.0 / total)); }
    if across < 4u && tile.present[across] { log_totals[rows[across] * QUERY_HEADS + head] = peak[across] + log(total[across]); }
}
