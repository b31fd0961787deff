// A partial sum waits in memory for merge.wgsl.
#import matmul/result: SPLITS, SUMMED_QUADS

@group(0) @binding(8) var<storage, read_write> partials: array<vec4f>; // [result_rows(), SPLITS, SUMMED_QUADS]

fn store_sum(split: u32, row: u32, quad: u32, sum: vec4f) {
    partials[(row * SPLITS + split) * SUMMED_QUADS + quad] = sum;
}
