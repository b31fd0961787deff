// Which tile of the result a workgroup owns, and which part of its sum.
#import common/step: flat_group
#import matmul/*: DEPTH
#import matmul/form_*: depth, result_rows
#import matmul/result: BIAS_GRAD, RESULT_QUADS, SPLITS
#import matmul/rows_*: enter_tiles, result_row, tiles_down
#import matmul/sum_*: store_sum

override TILE_COLS: u32;

const TILES_IN_ROW = (4u * RESULT_QUADS + TILE_COLS - 1u) / TILE_COLS;
// Neighbouring workgroups go down a stripe this many tiles high, so that both operands are reused from cache.
const STRIPE = 8u;

// The sum runs from chunk `first` to `end`. The last splits may be empty.
struct Tile { row: u32, col: u32, split: u32, first: u32, end: u32 }

fn group_count() -> u32 { return tiles_down() * TILES_IN_ROW * SPLITS; }

fn tile_of(group: vec3u) -> Tile {
    let index = flat_group(group) / SPLITS;
    let top = index / (STRIPE * TILES_IN_ROW) * STRIPE;
    let in_stripe = index % (STRIPE * TILES_IN_ROW);
    let height = min(STRIPE, tiles_down() - top);
    let row = enter_tiles(top + in_stripe % height);

    let split = flat_group(group) % SPLITS;
    let length = (depth() + SPLITS * DEPTH - 1u) / (SPLITS * DEPTH) * DEPTH;
    let first = split * length;
    return Tile(row, in_stripe / height * TILE_COLS, split, first, min(first + length, depth()));
}

// `row` and `quad` count from the tile's corner.
fn deliver(tile: Tile, row: u32, quad: u32, sum: vec4f) {
    if tile.row + row < result_rows() && tile.col / 4u + quad < RESULT_QUADS {
        store_sum(tile.split, result_row(tile.row + row), tile.col / 4u + quad, sum);
    }
}

// The tiles of the first column also find the gradient of the bias.
fn sums_bias(tile: Tile) -> bool { return BIAS_GRAD && tile.col == 0u; }

fn deliver_bias(tile: Tile, row: u32, sum: f32) {
    if tile.row + row < result_rows() { store_sum(tile.split, tile.row + row, RESULT_QUADS, vec4(sum)); }
}
