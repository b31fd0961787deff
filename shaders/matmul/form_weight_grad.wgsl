// dW = dYᵀ X, for the channels of one part of W.
#import common/step: row_count
#import matmul/merge | weights/matrix: CHANNELS, FIRST_CHANNEL

const LEFT_TRANSPOSED = true;
const RIGHT_TRANSPOSED = true;
const LEFT_FIRST_CHUNK = FIRST_CHANNEL / 16u;
const LEFT_CHUNKS = (CHANNELS + 15u) / 16u;

fn result_rows() -> u32 { return CHANNELS; }
fn depth() -> u32 { return (row_count() + 15u) / 16u; }
