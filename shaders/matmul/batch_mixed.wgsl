// matvec takes one token, and gives the weighted sum of its pairs' products. The pairs' rows lie end to end as one long
// row, and so do their experts' channels.
#import common/step: row_count
#import experts/choice: USED, expert_of
#import experts/mix: pair_weight
#import experts/stack: stacked_channel
#import input/rows: raw_input
#import matmul/matvec: Batch, ROUNDS
#import weights/*: LOAD_QUADS, Load
#import weights/matrix: LOADS, fetch

override GROUPS: u32; // workgroups for each token

const SUMMED_LOADS = USED * LOADS;

var<private> first_pair: u32;

fn batch_of(index: u32) -> Batch {
    let token = index / GROUPS;
    first_pair = token * USED;
    return Batch(token, token, index % GROUPS * ROUNDS, first_pair >= row_count());
}

fn pair_of(load: u32) -> u32 { return first_pair + min(load / LOADS, USED - 1u); }

fn fetch_weights(channel: u32, index: u32) -> Load { return fetch(stacked_channel(expert_of(pair_of(index)), channel), index % LOADS); }

fn fetch_input(token: u32, quad: u32) -> vec4f {
    let pair = pair_of(quad / LOAD_QUADS);
    return select(vec4f(), pair_weight(pair) * raw_input(pair, quad % (LOADS * LOAD_QUADS)), quad / LOAD_QUADS < SUMMED_LOADS);
}
