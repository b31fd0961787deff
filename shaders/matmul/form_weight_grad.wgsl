// dW = dYᵀ X, for the channels of one part of W.
#import matmul/rows_*: FIRST_TAKEN, TAKEN_CHANNELS, taken_rows

const LEFT_TRANSPOSED = true;
const RIGHT_TRANSPOSED = true;
const LEFT_FIRST_CHUNK = FIRST_TAKEN / 16u;
const LEFT_CHUNKS = (TAKEN_CHANNELS + 15u) / 16u;

fn result_rows() -> u32 { return TAKEN_CHANNELS; }
fn depth() -> u32 { return (taken_rows() + 15u) / 16u; }
