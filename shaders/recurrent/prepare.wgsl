// All that a chunk of the delta rule needs and that does not depend on the state: see chunk.wgsl.
// A workgroup takes one head of CHUNK rows, and a thread one pair of them. Pairs of two spans get zeros.
#import common/step: flat_group, row_count, span_index, span_of
#import recurrent/chunk: CHUNK, FACTORS_AT, GATES_AT, K_AT, W_AT, record_at
#import recurrent/gates: gates_of, scales_of
#import recurrent/heads: KEY_QUADS, VALUE_HEADS
#import recurrent/input: raw_key

const PITCH = 2u * KEY_QUADS + 1u; // odd, so that the rows fall in different banks

@group(0) @binding(5) var<storage, read_write> prepared: array<vec4f>;

var<workgroup> raw: array<vec4f, CHUNK * PITCH>; // q and k
var<workgroup> gates: array<vec4f, CHUNK>;
var<workgroup> starts: array<u32, CHUNK>;        // the first token of each one's chunk
var<workgroup> lower: array<f32, CHUNK * CHUNK>;
var<workgroup> pairs: array<f32, 2u * CHUNK * CHUNK>; // a row of W, and then one of P

// The product of alpha over the tokens from `start` up to `end`.
fn decay(start: u32, end: u32) -> f32 {
    var product = 1.0;
    for (var token = start; token < end; token++) { product *= gates[token].y; }
    return product;
}

@compute @workgroup_size(CHUNK * CHUNK)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = flat_group(group) / VALUE_HEADS * CHUNK;
    let head = flat_group(group) % VALUE_HEADS;
    if first >= row_count() { return; }
    let i = thread / CHUNK;
    let j = thread % CHUNK;
    let row = min(first + i, row_count() - 1u);
    let span = span_of(span_index(row));
    let start = max(span.first, first) - first;
    for (var quad = j; quad < 2u * KEY_QUADS; quad += CHUNK) {
        raw[i * PITCH + quad] = raw_key(row, head, quad / KEY_QUADS, quad % KEY_QUADS);
    }
    if j == 0u {
        gates[i] = gates_of(row, head);
        starts[i] = start;
    }
    workgroupBarrier();

    var squares = vec3f();
    var dots = vec2f();
    for (var quad = 0u; quad < KEY_QUADS; quad++) {
        let q = raw[i * PITCH + quad];
        let k = raw[i * PITCH + K_AT + quad];
        let other = raw[j * PITCH + K_AT + quad];
        squares += vec3(dot(q, q), dot(k, k), dot(other, other));
        dots += vec2(dot(q, other), dot(k, other));
    }
    let scales = scales_of(squares.xy);
    let pair = select(vec2f(), dots * scales * scales_of(squares.xz).y * decay(j + 1u, i + 1u), start <= j && j <= i);
    lower[thread] = gates[i].x * pair.y;
    pairs[2u * i * CHUNK + j] = select(0.0, gates[i].x, i == j);
    pairs[(2u * i + 1u) * CHUNK + j] = pair.x;
    workgroupBarrier();

    // Forward substitution, with a thread for each column.
    if i == 0u {
        for (var token = j + 1u; token < CHUNK && starts[token] <= j; token++) {
            var sum = 0.0;
            for (var m = j; m < token; m++) { sum -= lower[token * CHUNK + m] * pairs[2u * m * CHUNK + j]; }
            pairs[2u * token * CHUNK + j] = sum;
        }
    }
    workgroupBarrier();

    if first + i != row { return; }
    let at = record_at(row, head);
    for (var quad = j; quad < 2u * KEY_QUADS; quad += CHUNK) {
        prepared[at + quad] = raw[i * PITCH + quad] * select(scales.y, scales.x, quad < K_AT);
    }
    if j < CHUNK / 2u {
        let of_pairs = 2u * i * CHUNK + 4u * j;
        prepared[at + W_AT + j] = vec4(pairs[of_pairs], pairs[of_pairs + 1u], pairs[of_pairs + 2u], pairs[of_pairs + 3u]);
    } else if j == CHUNK / 2u {
        prepared[at + GATES_AT] = gates[i];
        prepared[at + FACTORS_AT] = vec4(decay(start, i + 1u), decay(i + 1u, min(span.first + span.rows - first, CHUNK)), scales);
    }
}
