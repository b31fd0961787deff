// Y = X Wᵀ
#import matmul/merge | weights/matrix: CHUNKS
#import matmul/rows_*: taken_rows

const LEFT_TRANSPOSED = false;
const RIGHT_TRANSPOSED = false;
const LEFT_FIRST_CHUNK = 0u;
const LEFT_CHUNKS = CHUNKS;

fn result_rows() -> u32 { return taken_rows(); }
fn depth() -> u32 { return CHUNKS; }
