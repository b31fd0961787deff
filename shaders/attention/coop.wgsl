// Any sum of sides.wgsl on the matrix units, with f16 inputs and f32 sums. Needs coop_stage.wgsl and coop_squares.wgsl.
// A term's weight is kept as a logarithm, its "level", and narrows to exp(level − base). Each row has a base, which
// rises only when a weight would outgrow f16. That is rare, so the sums can stay in the matrices.
enable f16;
enable wgpu_cooperative_matrix;

const COLUMNS = ROWS / ACROSS; // of a square, for each thread
const FRESH_LEVEL = 5.0;       // above a new base, the largest weight's
const HIGHEST_LEVEL = 11.0;    // and the highest that f16 holds

@group(0) @binding(5) var<storage, read_write> y: array<f32>; // [rows, RESULT_PITCH]

var<workgroup> outgrown: atomic<u32>;

// The positions of the other side that a tile meets, in blocks of ROWS, for one partner head after another.
struct Walk { place: Row, head: u32, first: u32, last: u32, blocks: u32 }

fn walk_of(ends: vec2u, head: u32) -> Walk {
    let place = row_of(ends.y);
    var span = vec2(0u, place.position);
    if OWNS_KEYS { span = vec2(ends.x, last_row_of_sequence(ends.x)) - place.pages_at; }
    return Walk(place, head, span.x, span.y, (span.y - span.x) / ROWS + 1u);
}

fn block_of(walk: Walk, step: u32) -> u32 {
    return walk.first + step % walk.blocks * ROWS;
}

// Positions past the end read the last one, since a stale cell could hold NaN.
fn hold_others(walk: Walk, step: u32, thread: u32) -> Held {
    let cell = cell_of(walk.place, min(block_of(walk, step) + thread / ACROSS, walk.last));
    return hold(!OWNS_KEYS, cell, partner(walk.head, step / walk.blocks), thread);
}

// Its weight is factor * exp(exponent), and that includes the scale of the staged vector that it multiplies.
struct Term { exponent: f32, factor: f32 }

fn term_of(own: Note, other: Note, at: u32) -> Term {
    let exponent = results[SCORES_AT + at] * own.scored_scale * other.scored_scale - (own.log_total + other.log_total);
    if !PULLS { return Term(exponent, other.mixed_scale); }
    let pull = results[PULLS_AT + at] * own.mixed_scale * other.mixed_scale;
    return Term(exponent, (pull - (own.dots + other.dots)) * other.scored_scale);
}

// A sum of exponentials is (peak, total), and stands for total * exp(peak).
fn add_exponentials(a: vec2f, b: vec2f) -> vec2f {
    let fade = exp(-abs(a.x - b.x));
    return select(vec2(b.x, a.y * fade + b.y), vec2(a.x, a.y + b.y * fade), a.x >= b.x);
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    // naga cannot tell that the result of `flat_group` is uniform, which matrix operations need.
    if group.y * FOLD + group.x >= table.tiles * OWN_HEADS { return; }
    let head = flat_group(group) % OWN_HEADS;
    // The tiles with the longest walks start first.
    let tile = flat_group(group) / OWN_HEADS;
    let ends = tile_ends(select(table.tiles - 1u - tile, tile, OWNS_KEYS));
    let walk = walk_of(ends, head);
    let corner = corner_of(subgroup);
    let line = thread / ACROSS;
    let row = min(ends.x + line, ends.y);
    let position = walk.place.position - (ends.y - row);

    var held = hold(OWNS_KEYS, row, head, thread);
    offer(held, thread);
    workgroupBarrier();
    stage(held, thread);
    held = hold_others(walk, 0u, thread);
    workgroupBarrier();
    let own = notes[line];
    var own_scored: Strip;
    var own_mixed: Strip;
    load_strip(&own_scored, SCORED_AT, corner);
    if PULLS { load_strip(&own_mixed, MIXED_AT, corner); }

    var sums: Mixture;
    var base = LOWEST;
    var total = vec2(LOWEST, 0.0);
    for (var step = 0u; step < PARTNERS * walk.blocks; step++) {
        offer(held, thread);
        workgroupBarrier();
        stage(held, thread);
        if thread == 0u { atomicStore(&outgrown, 0u); }
        workgroupBarrier();
        if step + 1u < PARTNERS * walk.blocks { held = hold_others(walk, step + 1u, thread); }
        dot_rows(&own_scored, SCORED_AT, SCORES_AT, corner);
        if PULLS { dot_rows(&own_mixed, MIXED_AT, PULLS_AT, corner); }
        workgroupBarrier();

        var weights: array<vec2f, COLUMNS>; // level and sign
        var top = LOWEST;
        for (var c = 0u; c < COLUMNS; c++) {
            let column = c * ACROSS + thread % ACROSS;
            let other = block_of(walk, step) + column;
            let meets = select(other <= position, other >= position && other <= walk.last, OWNS_KEYS);
            let term = term_of(own, notes[column], line * RESULTS_PITCH + column);
            weights[c] = select(vec2(LOWEST, 0.0), vec2(term.exponent + log(abs(term.factor) + 1e-37), sign(term.factor)), meets);
            top = max(top, weights[c].x);
            if OF == OUTPUT { total = add_exponentials(total, select(vec2(LOWEST, 0.0), vec2(term.exponent, 1.0), meets)); }
        }
        exchange[thread].x = top;
        if top - base > HIGHEST_LEVEL { atomicStore(&outgrown, 1u); }
        if workgroupUniformLoad(&outgrown) == 1u {
            var raised = base;
            for (var i = 0u; i < ACROSS; i++) { raised = max(raised, exchange[line * ACROSS + i].x - FRESH_LEVEL); }
            scale_rows(&sums, exp(base - raised), corner, thread);
            base = raised;
        }
        for (var c = 0u; c < COLUMNS; c++) {
            shares[line * SHARES_PITCH + c * ACROSS + thread % ACROSS] = f16(weights[c].y * exp(weights[c].x - base));
        }
        workgroupBarrier();
        add_mixture(&sums, select(MIXED_AT, SCORED_AT, PULLS), corner);
    }

    let present = ends.x + line <= ends.y;
    if OF == OUTPUT {
        exchange[thread] = total;
        workgroupBarrier();
        total = exchange[line * ACROSS];
        for (var i = 1u; i < ACROSS; i++) { total = add_exponentials(total, exchange[line * ACROSS + i]); }
        base = base - total.x - log(total.y);
        if present && thread % ACROSS == 0u { log_totals[row * QUERY_HEADS + head] = total.x + log(total.y); }
    }
    for (var square = 0u; square < SQUARES; square++) {
        show_square(&sums, square, corner);
        for (var column = thread % ACROSS; present && column < min(ROWS, HEAD_SIZE - square * ROWS); column += ACROSS) {
            y[row * RESULT_PITCH + head * HEAD_SIZE + square * ROWS + column] = results[line * RESULTS_PITCH + column] * exp(base) * RESULT_SCALE;
        }
    }
}
