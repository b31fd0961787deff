// Flash attention for prefill. A workgroup takes one head of up to 4 * DOWN consecutive rows of a sequence.
// A thread keeps four of those rows, one in each lane: first against a few keys, then for a few quads of the result.
override DOWN: u32;

const ACROSS = 16u;
const THREADS = DOWN * ACROSS;
const KEYS = 32u;
const OWN_KEYS = KEYS / ACROSS;
const OWN_QUADS = (HEAD_QUADS + ACROSS - 1u) / ACROSS;
const PITCH = HEAD_QUADS | 1u; // odd, to avoid bank conflicts

@group(0) @binding(1) var<storage> queries: array<vec4f>; // [rows, QUERY_HEADS, HEAD_QUADS]
@group(0) @binding(2) var<storage> cache: array<Cached>;
@group(0) @binding(5) var<storage, read_write> y: array<f32>; // [rows, OUT_PITCH]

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
    let tile = table.tiles_at + 2u * (table.tiles - 1u - flat_group(group) / QUERY_HEADS);
    let last_row = table.words[tile + 1u];
    let last = row_of(last_row);
    let down = thread / ACROSS;
    let across = thread % ACROSS;
    let wanted_rows = table.words[tile] + 4u * down + LANES;
    let rows = min(wanted_rows, vec4(last_row));
    let positions = last.position - (last_row - rows);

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
            var sum = mat4x4(mixed[o][0] * fade.x, mixed[o][1] * fade.y, mixed[o][2] * fade.z, mixed[o][3] * fade.w);
            for (var key = 0u; key < KEYS; key++) { sum += outer(shares[down * KEYS + key], staged[key * PITCH + quad]); }
            mixed[o] = sum;
        }
        workgroupBarrier();
    }

    exchange[thread] = total;
    workgroupBarrier();
    total = vec4f();
    for (var i = 0u; i < ACROSS; i++) { total += exchange[down * ACROSS + i]; }
    for (var o = 0u; o < OWN_QUADS; o++) {
        for (var i = 0u; i < 16u; i++) {
            let channel = 4u * (o * ACROSS + across) + i % 4u;
            if wanted_rows[i / 4u] <= last_row && channel < HEAD_SIZE {
                y[rows[i / 4u] * OUT_PITCH + head * HEAD_SIZE + channel] = mixed[o][i / 4u][i % 4u] / total[i / 4u];
            }
        }
    }
}
