// The input of a matvec is (residual + rms_norm(update)) * scalar, as a branch of Gemma ends. Every workgroup computes it,
// which saves a dispatch, and the first one stores it for the ops that follow.
#import common/reduce: THREADS, workgroup_sum
#import common/step: row_count
#import common/subgroup_*: Thread
#import input/affine: affine
#import input/rows: BATCH, IN_QUADS, WIDTH, source_row, within_width

override UPDATE_EPS: f32;
override UPDATE_OFFSET: f32;
override UPDATE_GAIN_AT: u32; // in `affine`
override SCALAR_AT: u32;      // likewise, or 0 if there is none

@group(0) @binding(1) var<storage> update: array<vec4f>; // [rows, IN_QUADS], like the next two
@group(0) @binding(9) var<storage> residual: array<vec4f>;
@group(0) @binding(10) var<storage, read_write> new_residual: array<vec4f>;

var<private> update_scales: vec4f; // the reciprocal RMS of each row of the batch

fn source(row: u32, quad: u32) -> vec4f {
    let at = row * IN_QUADS + quad;
    let scales = update_scales;
    let sum = residual[at] + update[at] * scales[row % BATCH] * (UPDATE_OFFSET + affine[UPDATE_GAIN_AT + quad]);
    if SCALAR_AT > 0u { return sum * affine[SCALAR_AT].x; }
    return sum;
}

fn begin_rows(first_row: u32, is_first_group: bool, thread: Thread) {
    var squares = vec4f();
    for (var quad = thread.index; quad < IN_QUADS; quad += THREADS) {
        /* unroll */ for (var r = 0u; r < BATCH; r++) {
            let values = within_width(update[source_row(first_row + r) * IN_QUADS + quad], quad);
            squares[r] += dot(values, values);
        }
    }
    update_scales = inverseSqrt(workgroup_sum(squares, thread) / f32(WIDTH) + UPDATE_EPS);
    if !is_first_group { return; }
    for (var row = first_row; row < min(first_row + BATCH, row_count()); row++) {
        for (var quad = thread.index; quad < IN_QUADS; quad += THREADS) { new_residual[row * IN_QUADS + quad] = source(row, quad); }
    }
}
