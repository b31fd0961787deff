// The input of matmul/tiled_int8.wgsl.
#import common/reduce: THREADS
#import common/subgroup_*: Thread
#import input/*: measure, normed
#import input/round: Digits, round_chunk
#import input/rows: raw_input

override PREPARED_CHUNKS: u32;

@group(0) @binding(11) var<storage, read_write> prepared: array<Digits>; // [rows, PREPARED_CHUNKS]
@group(0) @binding(12) var<storage, read_write> scales: array<f32>;      // [rows, PREPARED_CHUNKS]

fn prepare_row(row: u32, thread: Thread) {
    let moments = measure(row, thread);
    for (var chunk = thread.index; chunk < PREPARED_CHUNKS; chunk += THREADS) {
        var quads: mat4x4f;
        /* unroll */ for (var q = 0u; q < 4u; q++) { quads[q] = normed(raw_input(row, 4u * chunk + q), 4u * chunk + q, moments, 0u); }
        let rounded = round_chunk(quads);
        prepared[row * PREPARED_CHUNKS + chunk] = rounded.digits;
        scales[row * PREPARED_CHUNKS + chunk] = rounded.scale;
    }
}
