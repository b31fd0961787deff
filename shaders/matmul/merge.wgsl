// Adds up the partial sums of a split product and hands them to the epilogue. The order is fixed, so results repeat exactly.
// One workgroup per row.
#import common/reduce: THREADS
#import common/step: flat_group
#import common/subgroup_*: Thread
#import input/*: after_row
#import matmul/form_*: result_rows
#import matmul/result: SPLITS, SUMMED_QUADS
#import output/*: epilogue

override CHANNELS: u32;
override CHUNKS: u32;
override FIRST_CHANNEL: u32;

@group(0) @binding(8) var<storage> partials: array<vec4f>; // [result_rows(), SPLITS, SUMMED_QUADS]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let row = flat_group(group);
    if row >= result_rows() { return; }
    for (var quad = thread.index; quad < SUMMED_QUADS; quad += THREADS) {
        var sum = vec4f();
        /* unroll */ for (var split = 0u; split < SPLITS; split++) { sum += partials[(row * SPLITS + split) * SUMMED_QUADS + quad]; }
        epilogue(row, quad, sum);
    }
    after_row(row, thread);
}
