// Where the scans leave their results for the delta rule's gradients.
#import recurrent/heads: KEY_QUADS, VALUE_HEADS, VALUE_QUADS

override STRIDE: u32; // a state is kept only before every row that is a multiple of this

// In [rows / STRIDE, VALUE_HEADS, VALUE_QUADS, 4, KEY_QUADS]. The last two are a block's column and its depth.
fn boundary_at(row: u32, head: u32, quad: u32) -> u32 {
    return ((row / STRIDE * VALUE_HEADS + head) * VALUE_QUADS + quad) * 4u * KEY_QUADS;
}

fn update_at(row: u32, head: u32, quad: u32) -> u32 { return (row * VALUE_HEADS + head) * VALUE_QUADS + quad; }
