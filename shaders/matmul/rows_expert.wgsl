// A tiled product for each expert of one part of the matrix, on that expert's pairs. rows_dense.wgsl describes the functions.
// The products' rows of tiles follow each other, so a workgroup takes one expert.
#import experts/group: group_size, lists, open_group, pair_at
#import experts/lists: FIRST_TILES_AT, tiles_at
#import experts/stack: EXPERT_CHANNELS, FIRST_EXPERT, PART_EXPERTS, current_expert, stacked_channel
#import matmul/form_*: LEFT_TRANSPOSED
#import matmul/result: TILE_ROWS

override X_SHARED: u32; // pairs that read the same row of X

const TAKEN_CHANNELS = EXPERT_CHANNELS;
const FIRST_TAKEN = 0u;
const CHANNEL_TILES = (EXPERT_CHANNELS + TILE_ROWS - 1u) / TILE_ROWS; // down an expert's dW

fn taken_rows() -> u32 { return group_size(); }

fn tiles_down() -> u32 {
    if LEFT_TRANSPOSED { return PART_EXPERTS * CHANNEL_TILES; }
    return lists[FIRST_TILES_AT + FIRST_EXPERT + PART_EXPERTS] - lists[FIRST_TILES_AT + FIRST_EXPERT];
}

fn enter_tiles(down: u32) -> u32 {
    var within = down % CHANNEL_TILES;
    current_expert = FIRST_EXPERT + down / CHANNEL_TILES;
    if !LEFT_TRANSPOSED {
        let tile = lists[FIRST_TILES_AT + FIRST_EXPERT] + down;
        current_expert = lists[tiles_at() + tile];
        within = tile - lists[FIRST_TILES_AT + current_expert];
    }
    open_group(current_expert);
    return within * TILE_ROWS;
}

fn left_row(row: u32) -> u32 { return pair_at(row) / select(X_SHARED, 1u, LEFT_TRANSPOSED); }

fn right_row(row: u32) -> u32 {
    if LEFT_TRANSPOSED { return pair_at(row) / X_SHARED; }
    return stacked_channel(current_expert, min(row, EXPERT_CHANNELS - 1u));
}

fn result_row(row: u32) -> u32 {
    if LEFT_TRANSPOSED { return stacked_channel(current_expert, row); }
    return pair_at(row);
}
