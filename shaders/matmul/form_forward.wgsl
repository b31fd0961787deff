// Y = X Wᵀ. output/bias.wgsl finishes it.
const LEFT_ACROSS = false;
const RIGHT_ACROSS = false;
const LEFT_FIRST_CHUNK = 0u;
const LEFT_CHUNKS = CHUNKS;
const RESULT_WIDTH = CHANNELS;

fn result_rows() -> u32 { return row_count(); }
fn depth() -> u32 { return CHUNKS; }
