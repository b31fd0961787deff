// Carries dS, the gradient for the state, back over a sequence a chunk at a time. In the terms of chunk.wgsl:
//   dv = Wᵀ (Pᵀ dy + f k dS)      dS ← e[last] dS + qᵀ e dy - kᵀ e dv
// Each side takes half of the terms in the brackets.
#import common/quad: outer
#import common/step: span_of, table
#import recurrent/chunk: CHUNK, FACTORS_AT, K_AT, P_AT, W_AT
#import recurrent/heads: KEY_QUADS
#import recurrent/input: dy_of
#import recurrent/scan: CHUNK_QUADS, SCAN_THREADS, SLICE, chunk_decay, fetch, is_within, pair, place_of, read_state, record, share
#import recurrent/scan_*: keep_block, keep_update

var<workgroup> dys: array<vec4f, CHUNK_QUADS>;
var<workgroup> halves: array<vec4f, SCAN_THREADS>;
var<workgroup> dvs: array<vec4f, CHUNK_QUADS>;

@compute @workgroup_size(SCAN_THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let place = place_of(group, thread);
    if place.span >= table.spans { return; }
    let span = span_of(place.span);
    let last_chunk = (span.first + span.rows - 1u) / CHUNK;

    var block = mat4x4f();
    fetch(span, place.head, last_chunk * CHUNK, thread);
    for (var done = 0u; done <= last_chunk - span.first / CHUNK; done++) {
        let first = (last_chunk - done) * CHUNK;
        let row = first + place.token;
        if place.side == 0u {
            dys[place.element] = vec4f();
            if is_within(span, row) { dys[place.element] = dy_of(row, place.head, place.quad); }
        }
        share(place, block, thread);
        workgroupBarrier();

        fetch(span, place.head, max(first, CHUNK) - CHUNK, thread);
        let read = read_state(place, K_AT, place.side * KEY_QUADS / 2u, (place.side + 1u) * KEY_QUADS / 2u);
        var sum = record(place.token, FACTORS_AT).y * read;
        for (var i = place.side; i < CHUNK; i += 2u) { sum += pair(P_AT, i, place.token) * dys[i * SLICE + place.column]; }
        halves[thread] = sum;
        workgroupBarrier();

        if place.side == 0u {
            sum = vec4f();
            for (var at = place.column; at < CHUNK_QUADS; at += SLICE) {
                sum += pair(W_AT, at / SLICE, place.token) * (halves[at] + halves[CHUNK_QUADS + at]);
            }
            dvs[place.element] = sum;
            if is_within(span, row) { keep_update(place, row, sum); }
        }
        workgroupBarrier();

        let depth = min(place.depth, KEY_QUADS - 1u);
        block = chunk_decay(span, first) * block;
        for (var i = 0u; i < CHUNK; i++) {
            let decay = record(i, FACTORS_AT).x;
            block += outer(record(i, depth), decay * dys[i * SLICE + place.column]);
            block += outer(record(i, K_AT + depth), -decay * dvs[i * SLICE + place.column]);
        }
        keep_block(span, place, first, block);
        workgroupBarrier();
    }
}
