// matvec takes one pair, and reads only the channels of its expert.
#import common/step: row_count
#import experts/choice: expert_of
#import experts/stack: FIRST_EXPERT, PART_EXPERTS, current_expert, stacked_channel
#import input/rows: raw_input
#import matmul/matvec: Batch, ROUNDS
#import weights/*: Load
#import weights/matrix: LOADS, fetch

override GROUPS: u32;   // workgroups for each pair
override X_SHARED: u32; // pairs that read the same row of x

const SUMMED_LOADS = LOADS;

fn batch_of(index: u32) -> Batch {
    let pair = index / GROUPS;
    current_expert = expert_of(min(pair, row_count() - 1u));
    return Batch(pair, pair / X_SHARED, index % GROUPS * ROUNDS, pair >= row_count() || current_expert - FIRST_EXPERT >= PART_EXPERTS);
}

fn fetch_weights(channel: u32, index: u32) -> Load { return fetch(stacked_channel(current_expert, channel), index); }
fn fetch_input(row: u32, quad: u32) -> vec4f { return raw_input(row, quad); }
