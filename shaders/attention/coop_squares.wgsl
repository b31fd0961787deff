// Products of ROWS × ROWS squares on the matrix units. Each of four subgroups owns the quarter at its `corner`.
const SPAN = ROWS / 2u / SIDE;       // matrices along a quarter's side
const STEPS = SQUARES * ROWS / SIDE; // matrices along a head
const STRIDE = PITCH * SLOTS_IN_QUAD;
const RESULTS_PITCH = ROWS + 4u;
const SCORES_AT = 0u;
const PULLS_AT = ROWS * RESULTS_PITCH;
const SHARES_PITCH = ROWS + 8u;

alias Strip = array<Inputs, SPAN * STEPS>;          // a quarter's own rows
alias Mixture = array<Sums, SQUARES * SPAN * SPAN>; // a quarter of each square of the result

// A matrix's elements cannot be read or written, so they pass through these.
var<workgroup> results: array<f32, select(1u, 2u, PULLS) * PULLS_AT>;
var<workgroup> shares: array<f16, ROWS * SHARES_PITCH>;

// Where the driver picks narrower subgroups, the extra ones repeat the others' work.
fn corner_of(subgroup: u32) -> vec2u {
    return vec2(subgroup / 2u % 2u, subgroup % 2u) * ROWS / 2u;
}

fn staged_at(vectors: u32, row: u32, channel: u32) -> u32 {
    return (vectors + row * PITCH + channel / 4u) * SLOTS_IN_QUAD;
}

// Of matrix m of a quarter.
fn result_at(corner: vec2u, m: u32) -> u32 {
    return (corner.x + m / SPAN * SIDE) * RESULTS_PITCH + corner.y + m % SPAN * SIDE;
}

fn store_result(sum: Sums, at: u32) {
    let stride = RESULTS_PITCH;
    coopStoreT(sum, &results[at], stride);
}

fn load_strip(strip: ptr<function, Strip>, vectors: u32, corner: vec2u) {
    for (var m = 0u; m < SPAN * STEPS; m++) {
        (*strip)[m] = coopLoadT<Inputs>(&tiles[staged_at(vectors, corner.x + m / STEPS * SIDE, m % STEPS * SIDE)], STRIDE);
    }
}

// results[at ..] = own rows · staged rowsᵀ
fn dot_rows(own: ptr<function, Strip>, vectors: u32, at: u32, corner: vec2u) {
    var sums: array<Sums, SPAN * SPAN>;
    for (var k = 0u; k < STEPS; k++) {
        for (var j = 0u; j < SPAN; j++) {
            let others = coopLoad<Weights>(&tiles[staged_at(vectors, corner.y + j * SIDE, k * SIDE)], STRIDE);
            for (var i = 0u; i < SPAN; i++) { sums[i * SPAN + j] = coopMultiplyAdd((*own)[i * STEPS + k], others, sums[i * SPAN + j]); }
        }
    }
    for (var m = 0u; m < SPAN * SPAN; m++) { store_result(sums[m], at + result_at(corner, m)); }
}

// sums += shares · staged rows
fn add_mixture(sums: ptr<function, Mixture>, vectors: u32, corner: vec2u) {
    for (var k = 0u; k < ROWS; k += SIDE) {
        var weights: array<Inputs, SPAN>;
        for (var i = 0u; i < SPAN; i++) { weights[i] = coopLoadT<Inputs>(&shares[(corner.x + i * SIDE) * SHARES_PITCH + k], SHARES_PITCH); }
        for (var j = 0u; j < SQUARES * SPAN; j++) {
            let others = coopLoadT<Weights>(&tiles[staged_at(vectors, k, j / SPAN * ROWS + corner.y + j % SPAN * SIDE)], STRIDE);
            for (var i = 0u; i < SPAN; i++) {
                let m = (j / SPAN * SPAN + i) * SPAN + j % SPAN;
                (*sums)[m] = coopMultiplyAdd(weights[i], others, (*sums)[m]);
            }
        }
    }
}

// Leaves one square of the sums in `results`, for every thread to read.
fn show_square(sums: ptr<function, Mixture>, square: u32, corner: vec2u) {
    workgroupBarrier();
    for (var m = 0u; m < SPAN * SPAN; m++) { store_result((*sums)[square * SPAN * SPAN + m], result_at(corner, m)); }
    workgroupBarrier();
}

// Each thread gives its own row's factor.
fn scale_rows(sums: ptr<function, Mixture>, factor: f32, corner: vec2u, thread: u32) {
    for (var square = 0u; square < SQUARES; square++) {
        show_square(sums, square, corner);
        for (var column = thread % ACROSS; column < ROWS; column += ACROSS) { results[thread / ACROSS * RESULTS_PITCH + column] *= factor; }
        workgroupBarrier();
        for (var m = 0u; m < SPAN * SPAN; m++) {
            (*sums)[square * SPAN * SPAN + m] = coopLoadT<Sums>(&results[result_at(corner, m)], RESULTS_PITCH);
        }
    }
}
