// The input of matmul/coop.wgsl. The row waits in registers until its largest value is known.
#import common/quad: magnitude_bits
#import common/reduce: THREADS, workgroup_max
#import common/subgroup_*: Thread
#import input/*: measure, normed
#import input/halves: PREPARED_QUADS, store_halves, store_scale
#import input/rows: raw_input

const ROW_HELD = (PREPARED_QUADS + THREADS - 1u) / THREADS;

fn prepare_row(row: u32, thread: Thread) {
    let moments = measure(row, thread);
    var held: array<vec4f, ROW_HELD>;
    var largest = vec4f();
    /* unroll */ for (var i = 0u; i < ROW_HELD; i++) {
        let quad = i * THREADS + thread.index;
        held[i] = normed(raw_input(row, quad), quad, moments, 0u);
        largest = max(largest, abs(held[i]));
    }
    let factor = store_scale(row, magnitude_bits(workgroup_max(largest, thread)), thread.index);
    /* unroll */ for (var i = 0u; i < ROW_HELD; i++) { store_halves(row, i * THREADS + thread.index, held[i] * factor); }
}
