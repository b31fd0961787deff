// matvec's rows all take the whole matrix.
#import common/step: row_count
#import input/rows: BATCH, raw_input
#import matmul/matvec: Batch, ROUNDS
#import weights/*: Load
#import weights/matrix: CHANNELS, LOADS, fetch

override BATCHES: u32; // neighbouring workgroups take the other batches, while the weights are still in cache

const SUMMED_LOADS = LOADS;

fn batch_of(index: u32) -> Batch {
    let first_quad = index / BATCHES * ROUNDS;
    let row = index % BATCHES * BATCH;
    return Batch(row, row, first_quad, first_quad >= CHANNELS / 4u || (BATCHES > 1u && row >= row_count()));
}

fn fetch_weights(channel: u32, index: u32) -> Load { return fetch(channel, index); }
fn fetch_input(row: u32, quad: u32) -> vec4f { return raw_input(row, quad); }
