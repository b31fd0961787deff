// y = W x for BATCH rows. The threads of a workgroup share out x, and each keeps its part in registers for ROUNDS rounds
// of four channels. The next round's weights are fetched while the current ones are multiplied.
// A product_*.wgsl says in which type x is kept, and a batch_*.wgsl which rows and weights a workgroup takes.
#import common/reduce: THREADS
#import common/step: flat_group
#import common/subgroup_*: MAX_SUBGROUPS, Thread, lane_of, reduce_scatter, subgroup_count, subgroup_of
#import input/*: Moments, RMS_NORM, begin_rows, measure, normed, scale_of
#import input/rows: BATCH
#import matmul/batch_*: SUMMED_LOADS, batch_of, fetch_input, fetch_weights
#import matmul/coalesce: own_quads, quad_to_read
#import matmul/product_*: Operand, operand, product
#import output/*: epilogue
#import weights/*: LOAD_QUADS, Load

override ROUNDS: u32;

const PASSES = (SUMMED_LOADS + THREADS - 1u) / THREADS; // over x
const SUMS = ROUNDS * BATCH;

// The first row of y and of x, and the first quad of y. A spare workgroup has no work.
struct Batch { row: u32, input_row: u32, first_quad: u32, spare: bool }

// Each subgroup's quads of sums as [round, row], and then its sums of x². Four lanes each write a float of a quad.
var<workgroup> subgroup_sums: array<f32, 4u * MAX_SUBGROUPS * (SUMS + 1u)>;

fn fetch_round(quad: u32, index: u32) -> array<Load, 4> {
    let first = 4u * quad;
    return array(
        fetch_weights(first, index), fetch_weights(first + 1u, index), fetch_weights(first + 2u, index), fetch_weights(first + 3u, index),
    );
}

fn add_up_subgroups(at: u32, thread: Thread) -> vec4f {
    var sum = vec4f();
    for (var subgroup = 0u; subgroup < subgroup_count(thread); subgroup++) {
        let first = 4u * (subgroup * (SUMS + 1u) + at);
        sum += vec4(subgroup_sums[first], subgroup_sums[first + 1u], subgroup_sums[first + 2u], subgroup_sums[first + 3u]);
    }
    return sum;
}

// Sums `value` over the subgroup, into its quad `at`.
fn keep_sum(at: u32, value: vec4f, adds: bool, thread: Thread) {
    var sum = reduce_scatter(value, thread);
    if lane_of(thread) < 4u {
        let own = 4u * (subgroup_of(thread) * (SUMS + 1u) + at) + lane_of(thread);
        if adds { sum += subgroup_sums[own]; }
        subgroup_sums[own] = sum;
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let batch = batch_of(flat_group(group));
    if batch.spare { return; }
    let first_quad = batch.first_quad;

    var next = fetch_round(first_quad, thread.index);
    begin_rows(batch.input_row, first_quad == 0u, thread);
    // An RMS norm's scale is applied to the results, so that no product waits for it.
    var moments = Moments(vec4f(), vec4(1.0));
    if !RMS_NORM { moments = measure(batch.input_row, thread); }
    var squares = vec4f();
    var sums: array<vec4f, BATCH>;

    for (var turn = 0u; turn < PASSES; turn++) {
        var inputs: array<Operand, BATCH>;
        /* unroll */ for (var r = 0u; r < BATCH; r++) {
            var quads: array<vec4f, LOAD_QUADS>;
            /* unroll */ for (var q = 0u; q < LOAD_QUADS; q++) {
                let quad = turn * THREADS * LOAD_QUADS + quad_to_read(q, thread.index);
                let raw = fetch_input(batch.input_row + r, quad);
                squares[r] += dot(raw, raw);
                quads[q] = normed(raw, quad, moments, r);
            }
            inputs[r] = operand(own_quads(quads, turn == 0u && r == 0u, thread.index));
        }

        for (var round = 0u; round < ROUNDS; round++) {
            let w = next;
            let ahead = turn * ROUNDS + round + 1u;
            if ahead < PASSES * ROUNDS { next = fetch_round(first_quad + ahead % ROUNDS, ahead / ROUNDS * THREADS + thread.index); }
            /* unroll */ for (var r = 0u; r < BATCH; r++) {
                let input = inputs[r];
                sums[r] += vec4(product(w[0], input), product(w[1], input), product(w[2], input), product(w[3], input));
                // With one round, the sums can stay in registers from pass to pass.
                if ROUNDS > 1u || turn == PASSES - 1u {
                    keep_sum(round * BATCH + r, sums[r], ROUNDS > 1u && turn > 0u, thread);
                    sums[r] = vec4f();
                }
            }
        }
    }

    if RMS_NORM { keep_sum(SUMS, squares, false, thread); }
    workgroupBarrier();
    if thread.index < SUMS {
        var sum = add_up_subgroups(thread.index, thread);
        if RMS_NORM { sum *= scale_of(add_up_subgroups(SUMS, thread))[thread.index % BATCH]; }
        epilogue(batch.row + thread.index % BATCH, first_quad + thread.index / BATCH, sum);
    }
}
