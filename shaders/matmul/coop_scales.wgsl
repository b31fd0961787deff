// The scales of coop.wgsl's prepared rows. In Y = X Wᵀ and dX = dY W, a row's scale is applied to its result.
//
// dW = dYᵀ X sums over rows, and each row has two scales, dY's and X's. The result is multiplied by their largest product.
// Each row of dY is multiplied by its own product over the largest, which is a power of two and at most 1.
#import common/step: row_count
#import matmul/*: DEPTH, LEFT_ROW_LOADS, THREADS, prepared
#import matmul/coop: PREPARED_PITCH, results
#import matmul/form_*: LEFT_TRANSPOSED
#import matmul/result: BIAS_GRAD, TILE_ROWS
#import matmul/rows_*: left_row, right_row
#import matmul/tile: Tile, deliver_bias, sums_bias
#import weights/matrix: LOADS

override X_SCALE_AT: u32; // A row of X has its scale at this offset, counted in loads.

@group(0) @binding(2) var<storage> x_scales: array<vec4u>; // X is bound here a second time, to read its scales.

// For each row of a slice of dW's sum, dY's scale and its factor. Otherwise, the scale of each row of the tile.
var<workgroup> row_scales: array<vec2f, select(TILE_ROWS, 16u * DEPTH, LEFT_TRANSPOSED)>;

var<private> largest_product: f32;
var<private> with_bias: bool;
var<private> bias_sums: array<vec4f, 2>; // a thread stages the same eight channels of every row

fn left_scale(row: u32) -> f32 {
    return bitcast<f32>(prepared[left_row(row) * 2u * PREPARED_PITCH + LEFT_ROW_LOADS].x);
}

fn scales_of(row: u32) -> vec2f {
    return vec2(left_scale(row), bitcast<f32>(x_scales[min(right_row(row), row_count() - 1u) * LOADS + X_SCALE_AT].x));
}

// `row` counts from the top of the tile.
fn result_scale(row: u32) -> f32 {
    if LEFT_TRANSPOSED { return largest_product; }
    return row_scales[row].x;
}

fn fetch_scales(slice: u32, thread: u32) -> vec2f {
    const_assert !LEFT_TRANSPOSED || THREADS >= 16u * DEPTH;
    // Each scale is in a cache line of its own, so a thread with no row reads none.
    if !LEFT_TRANSPOSED || thread >= 16u * DEPTH { return vec2f(); }
    return scales_of(16u * slice + thread);
}

fn stage_scales(scales: vec2f, thread: u32) {
    if LEFT_TRANSPOSED && thread < 16u * DEPTH { row_scales[thread] = vec2(scales.x, scales.x * scales.y / largest_product); }
}

// The scales are fetched now, so that the epilogue waits for no memory.
fn start_scales(tile: Tile, thread: u32) {
    if LEFT_TRANSPOSED {
        start_balancing(tile, thread);
    } else {
        for (var row = thread; row < TILE_ROWS; row += THREADS) { row_scales[row].x = left_scale(tile.row + row); }
    }
}

// A subgroup reduction would be shorter, but a driver is known to crash on one beside matrices.
fn start_balancing(tile: Tile, thread: u32) {
    largest_product = 0x1p-120f;
    for (var row = 16u * tile.first + thread; row < 16u * tile.end; row += THREADS) {
        largest_product = max(largest_product, scales_of(row).x * scales_of(row).y);
    }
    results[thread] = largest_product;
    workgroupBarrier();
    for (var other = 0u; other < THREADS; other++) { largest_product = max(largest_product, results[other]); }
    with_bias = sums_bias(tile);
    stage_scales(fetch_scales(tile.first, thread), thread);
    workgroupBarrier();
}

// `quads` are from this row of the slice.
fn balance(quads: array<vec4<f16>, 2>, row: u32) -> array<vec4<f16>, 2> {
    let scales = row_scales[row];
    if BIAS_GRAD && with_bias {
        /* unroll */ for (var q = 0u; q < 2u; q++) { bias_sums[q] += vec4f(quads[q]) * scales.x; }
    }
    // The factor itself could be too small for f16.
    return array(vec4<f16>(vec4f(quads[0]) * scales.y), vec4<f16>(vec4f(quads[1]) * scales.y));
}

fn deliver_bias_sums(tile: Tile, thread: u32) {
    /* unroll */ for (var q = 0u; q < 2u; q++) {
        /* unroll */ for (var lane = 0u; lane < 4u; lane++) { results[4u * thread + lane] = bias_sums[q][lane]; }
        workgroupBarrier();
        for (var i = thread; i < TILE_ROWS / 2u; i += THREADS) {
            var sum = 0.0;
            for (var at = i; at < 4u * THREADS; at += TILE_ROWS / 2u) { sum += results[at]; }
            deliver_bias(tile, i / 4u * 8u + 4u * q + i % 4u, sum);
        }
        workgroupBarrier();
    }
}
