// A tiled product takes all the rows as they are stored, and all the channels of one part of the matrix.
#import common/step: row_count
#import matmul/form_*: result_rows
#import matmul/merge | weights/matrix: CHANNELS, FIRST_CHANNEL
#import matmul/result: TILE_ROWS

const TAKEN_CHANNELS = CHANNELS;
const FIRST_TAKEN = FIRST_CHANNEL;

fn taken_rows() -> u32 { return row_count(); }
fn tiles_down() -> u32 { return (result_rows() + TILE_ROWS - 1u) / TILE_ROWS; }
// Moves to a row of tiles, and gives its first row. It comes before any use of the rows.
fn enter_tiles(down: u32) -> u32 { return down * TILE_ROWS; }

// Where a row of each operand and of the result is stored. Left rows past the last repeat it.
fn left_row(row: u32) -> u32 { return min(row, row_count() - 1u); }
fn right_row(row: u32) -> u32 { return row; }
fn result_row(row: u32) -> u32 { return row; }
