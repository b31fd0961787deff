// The gated delta rule over a long span, a chunk at a time: see chunk.wgsl. Side 0 works out y, and side 1 works out u.
#import common/quad: outer
#import common/step: span_of, table
#import recurrent/chunk: CHUNK, FACTORS_AT, K_AT, P_AT, W_AT
#import recurrent/heads: KEY_QUADS
#import recurrent/input: value_of
#import recurrent/scan: CHUNK_QUADS, SCAN_THREADS, SLICE, chunk_decay, fetch, is_within, pair, place_of, read_state, record, share
#import recurrent/scan_*: KEEPS_U, begin, end, keep_block, keep_update

override SHORTEST_CHUNKED: u32;

var<workgroup> errors: array<vec4f, CHUNK_QUADS>;
var<workgroup> updates: array<vec4f, CHUNK_QUADS>; // u

@compute @workgroup_size(SCAN_THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let place = place_of(group, thread);
    if place.span >= table.spans { return; }
    let span = span_of(place.span);
    if span.rows < SHORTEST_CHUNKED { return; }

    var block = begin(span, place);
    fetch(span, place.head, span.first / CHUNK * CHUNK, thread);
    for (var first = span.first / CHUNK * CHUNK; first < span.first + span.rows; first += CHUNK) {
        let row = first + place.token;
        var v = vec4f();
        if place.side == 1u && is_within(span, row) { v = value_of(row, place.head, place.quad); }
        keep_block(span, place, first, block);
        share(place, block, thread);
        workgroupBarrier();

        fetch(span, place.head, first + CHUNK, thread);
        var result = vec4f();
        if place.side == 1u || !KEEPS_U {
            result = record(place.token, FACTORS_AT).x * read_state(place, place.side * K_AT, 0u, KEY_QUADS);
        }
        if place.side == 1u { errors[place.element] = v - result; }
        workgroupBarrier();

        if place.side == 1u {
            result = vec4f();
            for (var j = 0u; j < CHUNK; j++) { result += pair(W_AT, place.token, j) * errors[j * SLICE + place.column]; }
            updates[place.element] = result;
        }
        workgroupBarrier();

        if place.side == 0u && !KEEPS_U {
            for (var j = 0u; j < CHUNK; j++) { result += pair(P_AT, place.token, j) * updates[j * SLICE + place.column]; }
        }
        if place.side == u32(KEEPS_U) && is_within(span, row) { keep_update(place, row, result); }
        block = chunk_decay(span, first) * block;
        for (var j = 0u; j < CHUNK; j++) {
            block += outer(record(j, K_AT + min(place.depth, KEY_QUADS - 1u)), record(j, FACTORS_AT).y * updates[j * SLICE + place.column]);
        }
        workgroupBarrier();
    }
    end(span, place, block);
}
