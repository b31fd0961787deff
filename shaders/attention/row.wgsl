// Flash attention for decoding. A workgroup takes one row, up to four query heads that share their keys, and one split of
// those keys. For each block, PARTS threads score each key. Then a thread takes a few quads of the values in one column
// of the block's pages. Each column has its own online softmax, so the threads need no reduction until the end.
// A column is the keys at one offset in their pages. A lone row is a row that no prefill tile covers.
#import attention/cache_*: Cached, from_cache
#import attention/heads: GROUP, HEAD_QUADS, HEAD_SIZE, KV_HEADS, OUT_PITCH, QUERY_HEADS
#import attention/load_*: load_cached
#import attention/sinks: with_sink
#import attention/splits: split_count
#import attention/window: window_end, window_start
#import common/step: LOWEST, PAGE, Row, flat_group, lone_row, row_of, slot_of, table

override THREADS: u32;
override HEADS: u32; // A workgroup takes this many query heads, one in each component of a vec4.
override PARTS: u32; // This many threads share the dot product of one key.

const BUNDLES = (GROUP + HEADS - 1u) / HEADS;
const BLOCK = THREADS / PARTS;
const PAGES = BLOCK / PAGE;
const SLICES = THREADS / PAGE;
const KEY_QUADS = (HEAD_QUADS + PARTS - 1u) / PARTS;
const VALUE_QUADS = (HEAD_QUADS + SLICES - 1u) / SLICES;
const QUERY_PITCH = PARTS * KEY_QUADS;
const PIECES = (HEAD_SIZE + THREADS - 1u) / THREADS; // A head is stored in this many pieces, with a thread for each channel.
const PIECE_QUADS = min(HEAD_QUADS, THREADS / 4u);
const_assert HEADS * QUERY_PITCH <= THREADS;

@group(0) @binding(1) var<storage> queries: array<vec4f>; // [rows, QUERY_HEADS, HEAD_QUADS]
@group(0) @binding(3) var<storage, read_write> partials: array<f32>; // as merge.wgsl reads them
@group(0) @binding(5) var<storage, read_write> y: array<f32>;        // [rows, OUT_PITCH]

var<workgroup> query: array<vec4f, HEADS * QUERY_PITCH>;
var<workgroup> scores: array<vec4f, THREADS>; // [PARTS, BLOCK]
var<workgroup> column_stats: array<vec2f, PAGE>;
var<workgroup> column_outs: array<vec4f, PIECE_QUADS * (PAGE + 1u)>; // the padding avoids bank conflicts

// Reads past the end repeat the head's last quad or the split's last key, since a stale slot could hold NaN.
fn fetch(place: Row, position: u32, end: u32, head: u32, quad: u32) -> Cached {
    return load_cached(slot_of(place, min(position, end - 1u)), head, min(quad, HEAD_QUADS - 1u));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let bundle = flat_group(group) % BUNDLES;
    let kv_head = flat_group(group) / BUNDLES % KV_HEADS;
    let split = flat_group(group) / (BUNDLES * KV_HEADS) % split_count();
    let lone = flat_group(group) / (BUNDLES * KV_HEADS) / split_count();
    if lone >= table.lone_rows { return; }
    // With no tiles every row is lone, which saves a trip to memory.
    var row = lone;
    if table.tiles > 0u { row = lone_row(lone); }
    let place = row_of(row);

    let first_head = kv_head * GROUP + bundle * HEADS;
    let heads = min(HEADS, GROUP - bundle * HEADS);
    var query_quad = vec4f();
    if thread / QUERY_PITCH < heads && thread % QUERY_PITCH < HEAD_QUADS {
        query_quad = queries[(row * QUERY_HEADS + first_head + thread / QUERY_PITCH) * HEAD_QUADS + thread % QUERY_PITCH];
    }

    let first_key = window_start(place.position);
    let last_key = window_end(row, place);
    let keys_in_split = ((last_key - first_key) / (split_count() * BLOCK) + 1u) * BLOCK;
    let start = first_key + split * keys_in_split;
    let end = min(last_key + 1u, start + keys_in_split);
    let first_quad = thread / BLOCK * KEY_QUADS;
    let column = thread % PAGE;
    var row_max = vec4(LOWEST);
    var row_sum = vec4f();
    var out: array<vec4f, HEADS * VALUE_QUADS>;
    for (var first = start; first < end; first += BLOCK) {
        // All of the block's loads start before anything waits, even for the query.
        var keys: array<Cached, KEY_QUADS>;
        var values: array<Cached, PAGES * VALUE_QUADS>;
        /* unroll */ for (var i = 0u; i < KEY_QUADS; i++) {
            keys[i] = fetch(place, first + thread % BLOCK, end, kv_head, first_quad + i);
        }
        /* unroll */ for (var i = 0u; i < PAGES * VALUE_QUADS; i++) {
            let position = first + i / VALUE_QUADS * PAGE + column;
            values[i] = fetch(place, position, end, KV_HEADS + kv_head, i % VALUE_QUADS * SLICES + thread / PAGE);
        }
        if thread < HEADS * QUERY_PITCH { query[thread] = query_quad; }
        workgroupBarrier();

        var score = vec4f();
        /* unroll */ for (var i = 0u; i < KEY_QUADS; i++) {
            let key = from_cache(keys[i]);
            /* unroll */ for (var h = 0u; h < HEADS; h++) { score[h] += dot(query[h * QUERY_PITCH + first_quad + i], key); }
        }
        let present = first + thread % BLOCK < end;
        scores[thread] = select(vec4(LOWEST), score, present);
        workgroupBarrier();

        var column_scores = array<vec4f, PAGES>();
        var new_max = row_max;
        /* unroll */ for (var page = 0u; page < PAGES; page++) {
            /* unroll */ for (var part = 0u; part < PARTS; part++) { column_scores[page] += scores[part * BLOCK + page * PAGE + column]; }
            new_max = max(new_max, column_scores[page]);
        }
        let rescale = exp2(row_max - new_max);
        row_max = new_max;
        row_sum *= rescale;
        /* unroll */ for (var i = 0u; i < HEADS * VALUE_QUADS; i++) { out[i] *= rescale[i / VALUE_QUADS]; }
        /* unroll */ for (var page = 0u; page < PAGES; page++) {
            let p = exp2(column_scores[page] - row_max);
            row_sum += p;
            /* unroll */ for (var i = 0u; i < VALUE_QUADS; i++) {
                let value = from_cache(values[page * VALUE_QUADS + i]);
                /* unroll */ for (var h = 0u; h < HEADS; h++) { out[h * VALUE_QUADS + i] += p[h] * value; }
            }
        }
    }

    /* unroll */ for (var turn = 0u; turn < HEADS * PIECES; turn++) {
        let h = turn / PIECES;
        let piece = turn % PIECES;
        if turn > 0u { workgroupBarrier(); }
        if thread < PAGE { column_stats[column] = vec2(row_max[h], row_sum[h]); }
        /* unroll */ for (var i = 0u; i < VALUE_QUADS; i++) {
            let quad = i * SLICES + thread / PAGE;
            if i * SLICES / (THREADS / 4u) == piece && quad < HEAD_QUADS {
                column_outs[quad % (THREADS / 4u) * (PAGE + 1u) + column] = out[turn / PIECES * VALUE_QUADS + i];
            }
        }
        workgroupBarrier();
        let channel = piece * THREADS + thread;
        if h < heads && channel < HEAD_SIZE { merge_columns(lone, row, first_head + h, split, channel); }
    }
}

// A column with no keys has the lowest maximum, and so no weight. With several splits, merge.wgsl finishes the result.
fn merge_columns(lone: u32, row: u32, head: u32, split: u32, channel: u32) {
    var row_max = LOWEST;
    /* unroll */ for (var column = 0u; column < PAGE; column++) { row_max = max(row_max, column_stats[column].x); }
    var sums = vec2f(); // These are the softmax's denominator and the channel's weighted sum.
    /* unroll */ for (var column = 0u; column < PAGE; column++) {
        let out = column_outs[channel % THREADS / 4u * (PAGE + 1u) + column][channel % 4u];
        sums += vec2(column_stats[column].y, out) * exp2(column_stats[column].x - row_max);
    }
    if split == 0u {
        let softmax = with_sink(head, vec4(row_max), sums.xxxx);
        row_max = softmax.row_max.x;
        sums = vec2(softmax.row_sum.x, sums.y * softmax.rescale.x);
    }
    if split_count() == 1u {
        y[row * OUT_PITCH + head * HEAD_SIZE + channel] = sums.y / sums.x;
        return;
    }
    let at = ((lone * QUERY_HEADS + head) * split_count() + split) * (HEAD_SIZE + 2u);
    partials[at + 2u + channel] = sums.y;
    if channel == 0u {
        partials[at] = row_max;
        partials[at + 1u] = sums.x;
    }
}
