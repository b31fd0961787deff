// Y = X Wᵀ
const LEFT_ACROSS = false;
const RIGHT_ACROSS = false;
const LEFT_FIRST_CHUNK = 0u;
const LEFT_CHUNKS = CHUNKS;

fn result_rows() -> u32 { return row_count(); }
fn depth() -> u32 { return CHUNKS; }
