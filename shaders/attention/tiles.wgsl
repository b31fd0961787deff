// Flash attention's tiling. A workgroup owns one head of a tile, which is up to ROWS consecutive rows of a sequence, and
// it alone writes their results. It walks the keys that those queries see, BLOCK at a time, so no T×T buffer exists.
// For dk and dv the tile's rows are keys, and the blocks are of the queries that see them.
// A line is a row's index within its tile, and a column is a row's index within its block.
#import attention/heads: GROUP, HEAD_SIZE, KV_HEADS, QUERY_HEADS
#import attention/output | backward/attention_grads: finish_pair, store
#import attention/tensors: pair_at
#import attention/window: CAUSAL, WINDOW, window_end, window_start
#import backward/links: last_row_of_sequence
#import common/step: Row, row_of, slot_of, table

override ROWS: u32;
override THREADS: u32;
override KEY_TILES: bool;

const BLOCK = 32u;
const TILE_HEADS = select(QUERY_HEADS, KV_HEADS, KEY_TILES);
const BLOCK_HEADS = select(1u, GROUP, KEY_TILES); // One head of a tile meets this many heads of the blocks.

struct Tile {
    head: u32,
    first: u32,  // This is the tile's first row in the step.
    last: u32,
    place: Row,  // This is the last row's entry in the step's table.
    start: u32,  // The blocks cover the positions from `start` to `end`.
    end: u32,    // This position is included.
    blocks: u32, // Each of the BLOCK_HEADS heads has this many blocks.
}

struct Block { head: u32, start: u32 }

fn tile_of(group: u32) -> Tile {
    // The tiles with the most blocks start first.
    let at = table.tiles_at + 2u * select(table.tiles - 1u - group / TILE_HEADS, group / TILE_HEADS, KEY_TILES);
    let first = table.words[at];
    let last = table.words[at + 1u];
    let place = row_of(last);
    var span = vec2(window_start(place.position - (last - first)), window_end(last, place));
    if KEY_TILES { span = vec2(first, last_row_of_sequence(first)) - place.pages_at; }
    if KEY_TILES && WINDOW > 0u { span.y = min(span.y, place.position + WINDOW - 1u); }
    return Tile(group % TILE_HEADS, first, last, place, span.x, span.y, (span.y - span.x) / BLOCK + 1u);
}

// An index past the end gives a block that is safe to fetch.
fn block_of(tile: Tile, index: u32) -> Block {
    if !KEY_TILES { return Block(tile.head / GROUP, tile.start + index * BLOCK); }
    return Block(tile.head * GROUP + index % GROUP, tile.start + index / GROUP * BLOCK);
}

// A tile's lines past its last row repeat that row.
fn row_at(tile: Tile, line: u32) -> u32 {
    return min(tile.first + line, tile.last);
}

fn position_at(tile: Tile, line: u32) -> u32 {
    return tile.place.position - (tile.last - row_at(tile, line));
}

// A block's columns past the end repeat the last one, since a stale slot could hold NaN.
fn slot_at(tile: Tile, block: Block, column: u32) -> u32 {
    return slot_of(tile.place, min(block.start + column, tile.end));
}

// The causal mask and the window's, for four pairs of a line's position and a column's.
fn visible(tile: Tile, lines: vec4u, columns: vec4u) -> vec4<bool> {
    let queries = select(lines, columns, KEY_TILES);
    let keys = select(columns, lines, KEY_TILES);
    if !CAUSAL { return keys <= vec4(tile.end); }
    var mask = keys <= queries;
    if KEY_TILES { mask &= queries <= vec4(tile.end); }
    if WINDOW > 0u { mask &= queries < keys + WINDOW; }
    return mask;
}

// Stores two channels of a result, unless they are padding. The kernel has `finish_pair` and `store`.
fn store_pair(tensor: u32, tile: Tile, line: u32, pair: u32, value: vec2f) {
    if tile.first + line > tile.last || 2u * pair >= HEAD_SIZE { return; }
    let at = pair_at(tensor, tile.first + line, tile.head, pair);
    let result = finish_pair(tensor, position_at(tile, line), pair, value);
    store(tensor, at.x, result.x);
    if 2u * pair + 1u < HEAD_SIZE { store(tensor, at.y, result.y); }
}

// The line of a staged tile or the column of a staged block that a thread loads, and the first of its pieces there.
// Neighbouring threads read neighbouring memory, which in the paged cache is that of neighbouring keys.
fn loader_of(thread: u32, count: u32, paged: bool) -> vec2u {
    return select(vec2(thread / (THREADS / count), thread % (THREADS / count)), vec2(thread % count, thread / count), paged);
}
