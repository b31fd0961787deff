// The input of matmul/tiled.wgsl.
#import common/reduce: THREADS
#import common/subgroup_*: Thread
#import input/*: measure, normed
#import input/rows: IN_QUADS, raw_input

@group(0) @binding(11) var<storage, read_write> prepared: array<vec4f>; // [rows, IN_QUADS]

fn prepare_row(row: u32, thread: Thread) {
    let moments = measure(row, thread);
    for (var quad = thread.index; quad < IN_QUADS; quad += THREADS) {
        prepared[row * IN_QUADS + quad] = normed(raw_input(row, quad), quad, moments, 0u);
    }
}
