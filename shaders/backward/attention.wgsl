// One of attention's three gradients, in f32. Needs sides.wgsl and tiles.wgsl.
var<workgroup> own_scored: array<mat4x4f, DOWN * HEAD_QUADS>;
var<workgroup> own_mixed: array<mat4x4f, DOWN * HEAD_QUADS>;
var<workgroup> other_scored: array<vec4f, ACROSS * PITCH>;
var<workgroup> other_mixed: array<vec4f, ACROSS * PITCH>;
var<workgroup> shares: array<vec4f, THREADS>;

// The thread's four rows against one other row.
fn share_of(rows: vec4u, other: u32, query_head: u32, thread: u32) -> vec4f {
    var score = vec4f();
    var pull = vec4f();
    for (var quad = 0u; quad < HEAD_QUADS; quad++) {
        score += other_scored[thread % ACROSS * PITCH + quad] * own_scored[thread / ACROSS * HEAD_QUADS + quad];
        if PULLS { pull += other_mixed[thread % ACROSS * PITCH + quad] * own_mixed[thread / ACROSS * HEAD_QUADS + quad]; }
    }
    let query_rows = select(rows, vec4(other), OWNS_KEYS);
    let key_rows = select(vec4(other), rows, OWNS_KEYS);
    var share: vec4f;
    for (var i = 0u; i < 4u; i++) {
        share[i] = exp(score[i] - log_totals[query_rows[i] * QUERY_HEADS + query_head]);
        if PULLS { share[i] *= pull[i] - dots[query_rows[i] * DOTS_PITCH + query_head]; }
    }
    return select(vec4f(), share, key_rows <= query_rows);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if flat_group(group) / OWN_HEADS >= table.tiles { return; }
    let head = flat_group(group) % OWN_HEADS;
    let tile = tile_of(flat_group(group) / OWN_HEADS, thread);
    let down = thread / ACROSS;
    let across = thread % ACROSS;
    for (var quad = across; quad < HEAD_QUADS; quad += ACROSS) {
        for (var i = 0u; i < 4u; i++) {
            own_scored[down * HEAD_QUADS + quad][i] = scored(OWNS_KEYS, tile.rows[i], head, quad);
            own_mixed[down * HEAD_QUADS + quad][i] = mixed(OWNS_KEYS, tile.rows[i], head, quad);
        }
    }

    let first = select(row_of(tile.first).pages_at, tile.first, OWNS_KEYS);
    let last = select(tile.last, last_row_of_sequence(tile.first), OWNS_KEYS);
    var sums: array<mat4x4f, OWN_QUADS>;
    for (var member = 0u; member < PARTNERS; member++) {
        let other_head = partner(head, member);
        for (var block = first; block <= last; block += ACROSS) {
            let other = min(block + across, last);
            for (var quad = down; quad < HEAD_QUADS; quad += DOWN) {
                other_scored[across * PITCH + quad] = scored(!OWNS_KEYS, other, other_head, quad);
                other_mixed[across * PITCH + quad] = mixed(!OWNS_KEYS, other, other_head, quad);
            }
            workgroupBarrier();
            let share = share_of(tile.rows, other, select(head, other_head, OWNS_KEYS), thread);
            shares[thread] = select(vec4f(), share, block + across <= last);
            workgroupBarrier();
            for (var o = 0u; o < OWN_QUADS; o++) {
                for (var i = 0u; i < ACROSS; i++) {
                    let at = i * PITCH + min(o * ACROSS + across, HEAD_QUADS - 1u);
                    sums[o] += outer(shares[down * ACROSS + i], select(other_scored[at], other_mixed[at], !PULLS));
                }
            }
            workgroupBarrier();
        }
    }

    for (var o = 0u; o < OWN_QUADS; o++) { write_quad(tile, RESULT_PITCH, head, o * ACROSS + across, sums[o] * RESULT_SCALE); }
}
