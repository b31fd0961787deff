// y = W x for BATCH rows. The threads of a workgroup share out x, and each keeps its part in registers for ROUNDS rounds
// of four channels. The next round's weights are fetched while the current ones are multiplied.
// A product_*.wgsl says in which type x is kept.
#import common/reduce: THREADS
#import common/step: flat_group, row_count
#import common/subgroup_*: MAX_SUBGROUPS, Thread, is_leader, subgroup_count, subgroup_of, subgroup_sum
#import input/*: Moments, RMS_NORM, measure, normed, scale_of
#import input/rows: BATCH, raw_input
#import matmul/product_*: Operand, operand, product
#import output/*: epilogue
#import weights/*: LOAD_QUADS, Load
#import weights/matrix: CHANNELS, LOADS, fetch

override ROUNDS: u32;
override BATCHES: u32; // neighbouring workgroups take the other batches, while the weights are still in cache

const PASSES = (LOADS + THREADS - 1u) / THREADS; // over x
const SUMS = ROUNDS * BATCH;

// Each subgroup's sums as [round, row], and then its sums of x².
var<workgroup> subgroup_sums: array<vec4f, MAX_SUBGROUPS * (SUMS + 1u)>;

fn fetch_round(quad: u32, index: u32) -> array<Load, 4> {
    return array(fetch(4u * quad, index), fetch(4u * quad + 1u, index), fetch(4u * quad + 2u, index), fetch(4u * quad + 3u, index));
}

fn add_up_subgroups(at: u32, thread: Thread) -> vec4f {
    var sum = vec4f();
    for (var subgroup = 0u; subgroup < subgroup_count(thread); subgroup++) { sum += subgroup_sums[subgroup * (SUMS + 1u) + at]; }
    return sum;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let first_quad = flat_group(group) / BATCHES * ROUNDS;
    let first_row = flat_group(group) % BATCHES * BATCH;
    if first_quad >= CHANNELS / 4u || (BATCHES > 1u && first_row >= row_count()) { return; }
    let own_sums = subgroup_of(thread) * (SUMS + 1u);

    var next = fetch_round(first_quad, thread.index);
    // An RMS norm's scale is applied to the results, so that no product waits for it.
    var moments = Moments(vec4f(), vec4(1.0));
    if !RMS_NORM { moments = measure(first_row, thread); }
    var squares = vec4f();
    var sums: array<vec4f, BATCH>;

    for (var turn = 0u; turn < PASSES; turn++) {
        var inputs: array<Operand, BATCH>;
        /* unroll */ for (var r = 0u; r < BATCH; r++) {
            var quads: array<vec4f, LOAD_QUADS>;
            /* unroll */ for (var q = 0u; q < LOAD_QUADS; q++) {
                let quad = (turn * THREADS + thread.index) * LOAD_QUADS + q;
                let raw = raw_input(first_row + r, quad);
                squares[r] += dot(raw, raw);
                quads[q] = normed(raw, quad, moments, r);
            }
            inputs[r] = operand(quads);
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
                    var sum = subgroup_sum(sums[r], thread);
                    sums[r] = vec4f();
                    if is_leader(thread) {
                        if ROUNDS > 1u && turn > 0u { sum += subgroup_sums[own_sums + round * BATCH + r]; }
                        subgroup_sums[own_sums + round * BATCH + r] = sum;
                    }
                }
            }
        }
    }

    if RMS_NORM {
        squares = subgroup_sum(squares, thread);
        if is_leader(thread) { subgroup_sums[own_sums + SUMS] = squares; }
    }
    workgroupBarrier();
    if thread.index < SUMS {
        var sum = add_up_subgroups(thread.index, thread);
        if RMS_NORM { sum *= scale_of(add_up_subgroups(SUMS, thread))[thread.index % BATCH]; }
        epilogue(first_row + thread.index % BATCH, first_quad + thread.index / BATCH, sum);
    }
}
