// Brings a slice of both operands, DEPTH chunks of the sum, into workgroup memory. It passes through registers, so that
// one slice is fetched while the one before is multiplied. An operand is transposed if the sum runs over its rows.
// The body gives THREADS and DEPTH, and:
//   LEFT_LOAD_QUADS, LEFT_ROW_LOADS     the size of a load of the left operand, and how many are in a row
//   fetch_left(row, index) -> Left
//   stage_left(place, left, inside)     `place` is the row and load in the slice; it stages zeros unless `inside`
//   stage_right(place, load)
#import matmul/*: DEPTH, LEFT_LOAD_QUADS, LEFT_ROW_LOADS, Left, THREADS, fetch_left, stage_left, stage_right
#import matmul/form_*: LEFT_CHUNKS, LEFT_FIRST_CHUNK, LEFT_TRANSPOSED, RIGHT_TRANSPOSED
#import matmul/result: TILE_ROWS
#import matmul/rows_*: left_row, right_row, taken_rows
#import matmul/tile: TILE_COLS, Tile
#import weights/*: LOAD_QUADS, Load
#import weights/matrix: fetch

const LEFT_LOADS = 4u * DEPTH * TILE_ROWS / LEFT_LOAD_QUADS;
const RIGHT_LOADS = 4u * DEPTH * TILE_COLS / LOAD_QUADS;
const LEFT_HELD = (LEFT_LOADS + THREADS - 1u) / THREADS;
const RIGHT_HELD = (RIGHT_LOADS + THREADS - 1u) / THREADS;
// The loads of a left row that belong to this part of the matrix.
const LEFT_FIRST = 4u * LEFT_FIRST_CHUNK / LEFT_LOAD_QUADS;
const LEFT_END = min(LEFT_FIRST + 4u * LEFT_CHUNKS / LEFT_LOAD_QUADS, LEFT_ROW_LOADS);
const WHOLE_SLICES = (LEFT_END - LEFT_FIRST) * LEFT_LOAD_QUADS == (LEFT_CHUNKS + DEPTH - 1u) / DEPTH * 4u * DEPTH;

struct Slice { left: array<Left, LEFT_HELD>, right: array<Load, RIGHT_HELD> }

// The row and the load, in an operand as it is stored, at which a slice starts.
fn origin_of(transposed: bool, corner: u32, slice: u32, load_quads: u32) -> vec2u {
    return select(vec2(corner, 4u * slice / load_quads), vec2(16u * slice, corner / 4u / load_quads), transposed);
}

// The row and the load of a slice's i-th load, from its origin.
fn place_of(transposed: bool, side: u32, load_quads: u32, i: u32) -> vec2u {
    let in_row = select(4u * DEPTH, side / 4u, transposed) / load_quads;
    return vec2(i / in_row, i % in_row);
}

fn left_origin(tile: Tile, slice: u32) -> vec2u { return origin_of(LEFT_TRANSPOSED, tile.row, slice, LEFT_LOAD_QUADS) + vec2(0u, LEFT_FIRST); }
fn left_place(i: u32) -> vec2u { return place_of(LEFT_TRANSPOSED, TILE_ROWS, LEFT_LOAD_QUADS, i); }
fn right_place(i: u32) -> vec2u { return place_of(RIGHT_TRANSPOSED, TILE_COLS, LOAD_QUADS, i); }
fn is_load(i: u32, loads: u32) -> bool { return loads % THREADS == 0u || i < loads; }

// The last slice fetches itself again, since a branch here would part the loads from the multiplications that hide them.
fn slice_after(tile: Tile, slice: u32) -> u32 { return select(slice, slice + DEPTH, slice + DEPTH < tile.end); }

fn fetch_slice(tile: Tile, slice: u32, thread: u32) -> Slice {
    var fetched: Slice;
    /* unroll */ for (var n = 0u; n < LEFT_HELD; n++) {
        let at = left_origin(tile, slice) + left_place(n * THREADS + thread);
        if is_load(n * THREADS + thread, LEFT_LOADS) { fetched.left[n] = fetch_left(left_row(at.x), min(at.y, LEFT_END - 1u)); }
    }
    /* unroll */ for (var n = 0u; n < RIGHT_HELD; n++) {
        let at = origin_of(RIGHT_TRANSPOSED, tile.col, slice, LOAD_QUADS) + right_place(n * THREADS + thread);
        if is_load(n * THREADS + thread, RIGHT_LOADS) { fetched.right[n] = fetch(right_row(at.x), at.y); }
    }
    return fetched;
}

// Past the end of the sum the left operand is zero, which silences whatever the right one holds there.
fn stage_slice(fetched: Slice, tile: Tile, slice: u32, thread: u32) {
    /* unroll */ for (var n = 0u; n < LEFT_HELD; n++) {
        let place = left_place(n * THREADS + thread);
        let at = left_origin(tile, slice) + place;
        let inside = select(WHOLE_SLICES || at.y < LEFT_END, at.x < taken_rows(), LEFT_TRANSPOSED);
        if is_load(n * THREADS + thread, LEFT_LOADS) { stage_left(place, fetched.left[n], inside); }
    }
    /* unroll */ for (var n = 0u; n < RIGHT_HELD; n++) {
        if is_load(n * THREADS + thread, RIGHT_LOADS) { stage_right(right_place(n * THREADS + thread), fetched.right[n]); }
    }
}
