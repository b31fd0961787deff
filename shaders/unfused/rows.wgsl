// A prologue and an epilogue with no matmul between them: a norm, row selection, an activation or a sum. One workgroup per row.
#import common/reduce: THREADS
#import common/step: flat_group, row_count
#import common/subgroup_*: Thread
#import input/*: measure, normed
#import input/rows: IN_QUADS, raw_input
#import output/*: emit, y

override SCALE_WIDTH: u32; // If it is not 0, the result is multiplied by a weight of one value, or of one for each column.

@group(0) @binding(7) var<storage> scale_weight: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    let moments = measure(row, thread);
    for (var quad = thread.index; quad < IN_QUADS; quad += THREADS) {
        emit(row, quad, normed(raw_input(row, quad), quad, moments, 0u));
        if SCALE_WIDTH == 1u { y[row * IN_QUADS + quad] *= scale_weight[0].x; }
        if SCALE_WIDTH > 1u { y[row * IN_QUADS + quad] *= scale_weight[quad]; }
    }
}
