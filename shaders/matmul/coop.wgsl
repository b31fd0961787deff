// A product on the matrix units, with f16 inputs and f32 sums. DOWN × ACROSS subgroups each own TALL × WIDE matrices.
// The left operand is what input/halves.wgsl has stored, and coop_scales.wgsl deals with the scales of its rows.
#import common/step: FOLD
#import matmul/*: put
#import matmul/coop_*: ELEMENTS_IN_QUAD, Inputs, SIDE, Sums, TileElement, Weights
#import matmul/coop_scales: balance, deliver_bias_sums, fetch_scales, result_scale, stage_scales, start_scales
#import matmul/form_*: LEFT_TRANSPOSED, RIGHT_TRANSPOSED
#import matmul/result: TILE_ROWS
#import matmul/slice: fetch_slice, slice_after, stage_slice
#import matmul/tile: TILE_COLS, Tile, deliver, group_count, sums_bias, tile_of
#import weights/*: LOAD_QUADS, Load, decode_f16

enable f16;
enable wgpu_cooperative_matrix;

override THREADS: u32; // DOWN * ACROSS subgroups of the widest kind
override DOWN: u32;
override ACROSS: u32;
override DEPTH: u32;   // chunks in one slice
override BAND: u32;    // rows of the tile that go to the epilogue at a time
override PREPARED_CHUNKS: u32;
override PREPARED_PITCH: u32;

const TALL = TILE_ROWS / DOWN / SIDE;
const WIDE = TILE_COLS / ACROSS / SIDE;
// Steps along the sum that are written out. Drivers that emulate 8×8 matrices would take minutes over a whole slice.
const UNROLLED_STEPS = select(1u, DEPTH, SIDE == 16u);
const LEFT_LOAD_QUADS = 2u;
const LEFT_ROW_LOADS = 2u * PREPARED_CHUNKS;
// These are in quads. The padding avoids bank conflicts.
const LEFT_PITCH = select(4u * DEPTH, TILE_ROWS / 4u, LEFT_TRANSPOSED) + 2u;
const RIGHT_PITCH = select(4u * DEPTH, TILE_COLS / 4u, RIGHT_TRANSPOSED) + 2u;
const RIGHT_AT = select(TILE_ROWS, 16u * DEPTH, LEFT_TRANSPOSED) * LEFT_PITCH;
const STAGED_QUADS = RIGHT_AT + select(TILE_COLS, 16u * DEPTH, RIGHT_TRANSPOSED) * RIGHT_PITCH;
const RESULTS_PITCH = TILE_COLS + 8u;

alias Left = vec4u;

@group(0) @binding(1) var<storage> prepared: array<Left>; // [rows, 2 * PREPARED_PITCH]

var<workgroup> tiles: array<TileElement, STAGED_QUADS * ELEMENTS_IN_QUAD>; // each operand's slice, as it is stored
// A matrix's elements cannot be read, so results reach the epilogue through memory. dW's reductions use it too.
var<workgroup> results: array<f32, max(BAND * RESULTS_PITCH, select(0u, 4u * THREADS, LEFT_TRANSPOSED))>;

fn fetch_left(row: u32, index: u32) -> Left { return prepared[row * 2u * PREPARED_PITCH + index]; }

fn stage_left(place: vec2u, left: Left, inside: bool) {
    let words = select(Left(), left, inside);
    var quads = array(bitcast<vec4<f16>>(words.xy), bitcast<vec4<f16>>(words.zw));
    if LEFT_TRANSPOSED { quads = balance(quads, place.x); }
    /* unroll */ for (var q = 0u; q < 2u; q++) { put(2u * (place.x * (LEFT_PITCH / 2u) + place.y) + q, quads[q]); }
}

fn stage_right(place: vec2u, w: Load) {
    // An even index lets the compiler join two stores into one of 16 bytes.
    let at = 2u * ((RIGHT_AT / 2u) + place.x * (RIGHT_PITCH / 2u) + place.y * (LOAD_QUADS / 2u));
    /* unroll */ for (var q = 0u; q < LOAD_QUADS; q++) { put(at + q, decode_f16(w, q)); }
}

fn load_left(row: u32, k: u32) -> Inputs {
    const STRIDE = LEFT_PITCH * ELEMENTS_IN_QUAD;
    if LEFT_TRANSPOSED { return coopLoad<Inputs>(&tiles[k * STRIDE + row / 4u * ELEMENTS_IN_QUAD], STRIDE); }
    return coopLoadT<Inputs>(&tiles[row * STRIDE + k / 4u * ELEMENTS_IN_QUAD], STRIDE);
}

fn load_right(col: u32, k: u32) -> Weights {
    const STRIDE = RIGHT_PITCH * ELEMENTS_IN_QUAD;
    if RIGHT_TRANSPOSED { return coopLoadT<Weights>(&tiles[k * STRIDE + (RIGHT_AT + col / 4u) * ELEMENTS_IN_QUAD], STRIDE); }
    return coopLoad<Weights>(&tiles[col * STRIDE + (RIGHT_AT + k / 4u) * ELEMENTS_IN_QUAD], STRIDE);
}

fn store_result(sum: Sums, row: u32, col: u32) {
    let at = row * RESULTS_PITCH + col;
    let stride = RESULTS_PITCH;
    coopStoreT(sum, &results[at], stride);
}

fn deliver_band(tile: Tile, first_row: u32, thread: u32) {
    for (var i = thread; i < BAND * TILE_COLS / 4u; i += THREADS) {
        let row = i / (TILE_COLS / 4u);
        let quad = i % (TILE_COLS / 4u);
        let at = row * RESULTS_PITCH + 4u * quad;
        let sum = vec4(results[at], results[at + 1u], results[at + 2u], results[at + 3u]);
        deliver(tile, first_row + row, quad, sum * result_scale(first_row + row));
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    // naga cannot tell that the result of `flat_group` is uniform, which matrix operations need.
    if group.y * FOLD + group.x >= group_count() { return; }
    let tile = tile_of(group);
    // Where the driver picks narrower subgroups, the extra ones repeat the others' work.
    let down = subgroup / ACROSS % DOWN;
    let first_col = subgroup % ACROSS * WIDE * SIDE;

    var sums: array<array<Sums, WIDE>, TALL>;
    var next = fetch_slice(tile, tile.first, thread);
    start_scales(tile, thread);
    for (var slice = tile.first; slice < tile.end; slice += DEPTH) {
        stage_slice(next, tile, slice, thread);
        workgroupBarrier();
        next = fetch_slice(tile, slice_after(tile, slice), thread);
        let next_scales = fetch_scales(slice_after(tile, slice), thread);
        for (var first = 0u; first < 16u * DEPTH; first += UNROLLED_STEPS * SIDE) {
            /* unroll */ for (var step = 0u; step < UNROLLED_STEPS; step++) {
                let k = first + step * SIDE;
                var right: array<Weights, WIDE>;
                /* unroll */ for (var j = 0u; j < WIDE; j++) { right[j] = load_right(first_col + j * SIDE, k); }
                /* unroll */ for (var i = 0u; i < TALL; i++) {
                    let left = load_left((i * DOWN + down) * SIDE, k);
                    /* unroll */ for (var j = 0u; j < WIDE; j++) { sums[i][j] = coopMultiplyAdd(left, right[j], sums[i][j]); }
                }
            }
        }
        stage_scales(next_scales, thread);
        workgroupBarrier();
    }

    // The subgroups' rows of matrices alternate, so that all have a part in a band. The loop stays rolled, so that the
    // epilogue is compiled once.
    for (var first_row = 0u; first_row < TILE_ROWS; first_row += BAND) {
        /* unroll */ for (var i = 0u; i < TALL; i++) {
            let row = (i * DOWN + down) * SIDE - first_row;
            if row < BAND {
                /* unroll */ for (var j = 0u; j < WIDE; j++) { store_result(sums[i][j], row, first_col + j * SIDE); }
            }
        }
        workgroupBarrier();
        deliver_band(tile, first_row, thread);
        workgroupBarrier();
    }
    if sums_bias(tile) { deliver_bias_sums(tile, thread); }
}
