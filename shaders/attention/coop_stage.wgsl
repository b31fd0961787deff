// Brings ROWS rows of one side of attention into workgroup memory as f16, each vector scaled to its largest value.
// ACROSS threads share a row. They `hold` it, `offer` its peaks, and after a barrier `stage` it.
override THREADS: u32;

const ROWS = 32u;
const ACROSS = THREADS / ROWS;
const SQUARES = (HEAD_SIZE + ROWS - 1u) / ROWS; // in the width of a head
const HELD = SQUARES * ROWS / 4u / ACROSS;
const PITCH = SQUARES * ROWS / 4u + 2u; // in quads; the padding avoids bank conflicts
const SCORED_AT = 0u;
const MIXED_AT = ROWS * PITCH;
const PEAK = 1024.0;

// What a row has besides its vectors. A key's log_total and dots are zero.
struct Note { scored_scale: f32, mixed_scale: f32, log_total: f32, dots: f32 }
struct Held { scored: array<vec4f, HELD>, mixed: array<vec4f, HELD>, log_total: f32, dots: f32 }

var<workgroup> tiles: array<Slot, 2u * MIXED_AT * SLOTS_IN_QUAD>;
var<workgroup> notes: array<Note, ROWS>;
var<workgroup> exchange: array<vec2f, THREADS>; // between the threads of a row

fn hold(as_key: bool, row: u32, head: u32, thread: u32) -> Held {
    var held: Held;
    for (var i = 0u; i < HELD; i++) {
        let quad = i * ACROSS + thread % ACROSS;
        if quad < HEAD_QUADS {
            held.scored[i] = scored(as_key, row, head, quad);
            held.mixed[i] = mixed(as_key, row, head, quad);
        }
    }
    if !as_key && OF != OUTPUT {
        held.log_total = log_totals[row * QUERY_HEADS + head];
        held.dots = dots[row * DOTS_PITCH + head];
    }
    return held;
}

fn offer(held: Held, thread: u32) {
    var bits = bitcast<vec2u>(vec2f(1e-30));
    for (var i = 0u; i < HELD; i++) { bits = max(bits, vec2(magnitude_bits(held.scored[i]), magnitude_bits(held.mixed[i]))); }
    exchange[thread] = bitcast<vec2f>(bits);
}

fn stage(held: Held, thread: u32) {
    let line = thread / ACROSS;
    var bits = vec2u();
    for (var i = 0u; i < ACROSS; i++) { bits = max(bits, bitcast<vec2u>(exchange[line * ACROSS + i])); }
    let scales = bitcast<vec2f>(bits) / PEAK;
    for (var i = 0u; i < HELD; i++) {
        let at = line * PITCH + i * ACROSS + thread % ACROSS;
        put(SCORED_AT + at, vec4<f16>(held.scored[i] * (1.0 / scales.x)));
        put(MIXED_AT + at, vec4<f16>(held.mixed[i] * (1.0 / scales.y)));
    }
    if thread % ACROSS == 0u { notes[line] = Note(scales.x, scales.y, held.log_total, held.dots); }
}
