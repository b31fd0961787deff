// What the kernels of attention's gradients share. With p = exp2(q·k − lse), dp = dy·v and ds = p (dp − delta):
//   dq = SCALE Σ ds k      dk = SCALE Σ ds q      dv = Σ p dy
// Tiles of queries make dq. Tiles of keys make dk and dv, from the transposes of p, dp and ds.
#import attention/heads: LOG2_E, QUERY_HEADS, SCALE
#import attention/rope: rotate_pair
#import attention/tensors: DY, K, Q, V
#import attention/tiles: Block, KEY_TILES, Tile, row_at, slot_at

override WITH_DQK: bool; // dq or dk is wanted
override WITH_DV: bool;

// The factors of the scores and of dp, in the tile and in the blocks.
const TILE_QK = select(Q, K, KEY_TILES);
const BLOCK_QK = select(K, Q, KEY_TILES);
const TILE_DP = select(DY, V, KEY_TILES);
const BLOCK_DP = select(V, DY, KEY_TILES);
const DQK_SCALE = select(SCALE, 1.0 / LOG2_E, KEY_TILES); // the stored queries are scaled already

@group(0) @binding(4) var<storage> stats: array<vec2f>;         // [rows, QUERY_HEADS]: lse, delta
@group(0) @binding(5) var<storage, read_write> dqk: array<f32>; // [rows, OUT_PITCH or KV_PITCH]
@group(0) @binding(6) var<storage, read_write> dv: array<f32>;  // [rows, KV_PITCH]

// The lse and delta of the query in a pair of a line and a column.
fn stats_at(tile: Tile, block: Block, line: u32, column: u32) -> vec2f {
    if KEY_TILES { return stats[slot_at(tile, block, column) * QUERY_HEADS + block.head]; }
    return stats[row_at(tile, line) * QUERY_HEADS + tile.head];
}

// Rounding must not take a probability past 1, however large the scores are.
fn probabilities(scores: vec4f, lse: vec4f, mask: vec4<bool>) -> vec4f {
    return select(vec4f(), exp2(min(scores - lse, vec4f())), mask);
}

// dq and dk go on through RoPE's gradient.
fn finish_pair(tensor: u32, position: u32, pair: u32, value: vec2f) -> vec2f {
    if tensor == V { return value; }
    return rotate_pair(value, position, pair);
}

fn store(tensor: u32, at: u32, value: f32) {
    if tensor == V { dv[at] = value; } else { dqk[at] = value; }
}
