// A product in f32, with no optional feature. DOWN × 16 threads each keep BLOCKS² blocks of 4×4 results in registers.
#import common/quad: LANES, outer
#import common/step: flat_group
#import input/from_*: source
#import input/rows: IN_QUADS, source_row, within_width
#import matmul/form_*: LEFT_TRANSPOSED, RIGHT_TRANSPOSED
#import matmul/result: TILE_ROWS
#import matmul/slice: fetch_slice, slice_after, stage_slice
#import matmul/tile: TILE_COLS, deliver, deliver_bias, group_count, sums_bias, tile_of
#import weights/*: LOAD_QUADS, Load
#import weights/matrix: decode

const BLOCKS = TILE_COLS / 64u;
const DOWN = TILE_ROWS / 4u / BLOCKS;
const THREADS = 16u * DOWN;
const DEPTH = max(128u / TILE_COLS, select(LOAD_QUADS / 4u, 0u, RIGHT_TRANSPOSED));
// A quad of padding in each line avoids bank conflicts, where 32 KiB leave room for it.
const PADDING = u32(DEPTH * (TILE_ROWS + TILE_COLS) < 512u);
const LEFT_LINE = TILE_ROWS / 4u + PADDING;
const RIGHT_LINE = TILE_COLS / 4u + PADDING;
const LEFT_LOAD_QUADS = 2u;
const LEFT_ROW_LOADS = (IN_QUADS + 1u) / 2u;

// An operand's slice in workgroup memory: where it starts, its quads along the tile's side, and how it lies.
struct Staged { at: u32, line: u32, transposed: bool }

fn left_staged() -> Staged { return Staged(0u, LEFT_LINE, LEFT_TRANSPOSED); }
fn right_staged() -> Staged { return Staged(16u * DEPTH * LEFT_LINE, RIGHT_LINE, RIGHT_TRANSPOSED); }

// Each slice is in 4×4 blocks, which hold its quads as they are stored: [4 * DEPTH, quad in block, line].
var<workgroup> tiles: array<vec4f, 16u * DEPTH * (LEFT_LINE + RIGHT_LINE)>;

struct Left { low: vec4f, high: vec4f, first_quad: u32 }

fn fetch_left(row: u32, index: u32) -> Left {
    return Left(source(source_row(row), 2u * index), source(source_row(row), min(2u * index + 1u, IN_QUADS - 1u)), 2u * index);
}

fn put(staged: Staged, row: u32, quad: u32, value: vec4f) {
    tiles[staged.at + select((4u * quad + row % 4u) * staged.line + row / 4u, row * staged.line + quad, staged.transposed)] = value;
}

fn stage_left(place: vec2u, left: Left, inside: bool) {
    put(left_staged(), place.x, 2u * place.y, select(vec4f(), within_width(left.low, left.first_quad), inside));
    put(left_staged(), place.x, 2u * place.y + 1u, select(vec4f(), within_width(left.high, left.first_quad + 1u), inside));
}

fn stage_right(place: vec2u, w: Load) {
    /* unroll */ for (var q = 0u; q < LOAD_QUADS; q++) { put(right_staged(), place.x, LOAD_QUADS * place.y + q, decode(w, q)); }
}

// Column i is four neighbouring rows or channels, at depth k + i.
fn read_block(staged: Staged, k: u32, block: u32) -> mat4x4f {
    let at = staged.at + (k + LANES) * staged.line + block;
    let quads = mat4x4(tiles[at.x], tiles[at.y], tiles[at.z], tiles[at.w]);
    if staged.transposed { return quads; }
    return transpose(quads);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if flat_group(group) >= group_count() { return; }
    let tile = tile_of(group);
    let down = thread / 16u;
    let across = thread % 16u;

    var sums: array<mat4x4f, BLOCKS * BLOCKS>; // a column for each row
    var bias_sum = 0.0;                        // of row `thread`
    var next = fetch_slice(tile, tile.first, thread);
    for (var slice = tile.first; slice < tile.end; slice += DEPTH) {
        stage_slice(next, tile, slice, thread);
        workgroupBarrier();
        next = fetch_slice(tile, slice_after(tile, slice), thread);
        for (var k = 0u; k < 16u * DEPTH; k += 4u) {
            /* unroll */ for (var b = 0u; b < BLOCKS * BLOCKS; b++) {
                let left = read_block(left_staged(), k, b / BLOCKS * DOWN + down);
                let right = read_block(right_staged(), k, b % BLOCKS * 16u + across);
                sums[b] = sums[b] + outer(left[0], right[0]) + outer(left[1], right[1]) + outer(left[2], right[2]) + outer(left[3], right[3]);
            }
        }
        if sums_bias(tile) && thread < TILE_ROWS {
            for (var k = 0u; k < 16u * DEPTH; k++) { bias_sum += tiles[k * LEFT_LINE + thread / 4u][thread % 4u]; }
        }
        workgroupBarrier();
    }

    // The loop stays rolled, so that the epilogue is compiled once.
    for (var i = 0u; i < 4u * BLOCKS * BLOCKS; i++) {
        var sum: vec4f;
        /* unroll */ for (var j = 0u; j < 4u * BLOCKS * BLOCKS; j++) { sum = select(sum, sums[j / 4u][j % 4u], i == j); }
        deliver(tile, 4u * (i / 4u / BLOCKS * DOWN + down) + i % 4u, i / 4u % BLOCKS * 16u + across, sum);
    }
    if sums_bias(tile) && thread < TILE_ROWS { deliver_bias(tile, thread, bias_sum); }
}
