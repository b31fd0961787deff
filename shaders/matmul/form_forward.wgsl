// Y = X Wᵀ
#import common/step: row_count
#import matmul/merge | weights/matrix: CHUNKS

const LEFT_TRANSPOSED = false;
const RIGHT_TRANSPOSED = false;
const LEFT_FIRST_CHUNK = 0u;
const LEFT_CHUNKS = CHUNKS;

fn result_rows() -> u32 { return row_count(); }
fn depth() -> u32 { return CHUNKS; }
