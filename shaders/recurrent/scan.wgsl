// What the passes over a span's chunks share. The state's value channels do not mix, so a workgroup takes SLICE quads of one
// head, and each thread holds a block of those in registers.
#import common/step: Span, flat_group
#import recurrent/chunk: CHUNK, FACTORS_AT, RECORD, record_at
#import recurrent/heads: KEY_QUADS, VALUE_HEADS, VALUE_QUADS

override SLICE: u32;

const SLICES = (VALUE_QUADS + SLICE - 1u) / SLICE;
const CHUNK_QUADS = CHUNK * SLICE;
const SCAN_THREADS = 2u * CHUNK_QUADS;
const PITCH = RECORD | 1u; // odd, so that the rows fall in different banks
const FETCHES = (CHUNK * RECORD + SCAN_THREADS - 1u) / SCAN_THREADS;

@group(0) @binding(2) var<storage> prepared: array<vec4f>;

var<workgroup> records: array<vec4f, CHUNK * PITCH>;
var<workgroup> slice: array<vec4f, 4u * KEY_QUADS * SLICE>;
// The next chunk's records, which travel while this chunk is worked on.
var<private> fetched: array<vec4f, FETCHES>;

// A thread's place. It has a block of the state at `depth`, and on one of two sides an element of the chunk at `token`.
struct Place {
    span: u32,
    head: u32,
    quad: u32,
    column: u32, // the quad within the slice
    depth: u32,
    side: u32,
    token: u32,
    element: u32,
}

fn place_of(group: vec3u, thread: u32) -> Place {
    let flat = flat_group(group);
    let column = thread % SLICE;
    let element = thread % CHUNK_QUADS;
    let quad = flat % SLICES * SLICE + column;
    return Place(flat / SLICES / VALUE_HEADS, flat / SLICES % VALUE_HEADS, quad, column, thread / SLICE, thread / CHUNK_QUADS, element / SLICE, element);
}

fn is_within(span: Span, row: u32) -> bool { return row - span.first < span.rows; }

// Rows outside the span get zeros, which take them out of every product.
fn fetch(span: Span, head: u32, first: u32, thread: u32) {
    /* unroll */ for (var i = 0u; i < FETCHES; i++) {
        let at = i * SCAN_THREADS + thread;
        let row = first + at / RECORD;
        let nearest = clamp(row, span.first, span.first + span.rows - 1u);
        fetched[i] = select(vec4f(), prepared[record_at(nearest, head) + at % RECORD], row == nearest);
    }
}

// Puts the fetched records and the thread's block in workgroup memory.
fn share(place: Place, block: mat4x4f, thread: u32) {
    /* unroll */ for (var i = 0u; i < FETCHES; i++) {
        let at = i * SCAN_THREADS + thread;
        if at < CHUNK * RECORD { records[at / RECORD * PITCH + at % RECORD] = fetched[i]; }
    }
    if place.depth < KEY_QUADS {
        /* unroll */ for (var i = 0u; i < 4u; i++) { slice[(4u * place.depth + i) * SLICE + place.column] = block[i]; }
    }
}

fn record(token: u32, at: u32) -> vec4f { return records[token * PITCH + at]; }

// An entry of W or P.
fn pair(at: u32, i: u32, j: u32) -> f32 { return records[i * PITCH + at + j / 4u][j % 4u]; }

// The decay over the whole chunk.
fn chunk_decay(span: Span, first: u32) -> f32 { return record(min(span.first + span.rows - first, CHUNK) - 1u, FACTORS_AT).x; }

// The product of the state with the q or k at `at`, over the quads from `start` up to `end`.
fn read_state(place: Place, at: u32, start: u32, end: u32) -> vec4f {
    var sum = vec4f();
    for (var depth = start; depth < end; depth++) {
        let top = 4u * depth * SLICE + place.column;
        sum += mat4x4(slice[top], slice[top + SLICE], slice[top + 2u * SLICE], slice[top + 3u * SLICE]) * record(place.token, at + depth);
    }
    return sum;
}
