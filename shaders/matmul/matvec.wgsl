// y = W x for a few rows. A workgroup owns QUADS quads of y in BATCH rows; its threads share out the chunks of x.
override QUADS: u32;
override BATCHES: u32; // neighbouring workgroups take the other batches, while the weights are still in cache

const SUMS = BATCH * QUADS;

var<workgroup> team_sums: array<vec4f, MOST_TEAMS * SUMS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let first_quad = flat_group(group) / BATCHES * QUADS;
    let first_row = flat_group(group) % BATCHES * BATCH;
    if first_quad >= CHANNELS / 4u || (BATCHES > 1u && first_row >= row_count()) { return; }

    var sums: array<vec4f, SUMS>;
    var moments: Moments;
    for (var first_chunk = 0u; first_chunk < CHUNKS; first_chunk += THREADS) {
        let chunk = first_chunk + thread.index;
        var chunks: array<Chunk, 4u * QUADS>;
        for (var c = 0u; c < 4u * QUADS; c++) { chunks[c] = fetch(4u * first_quad + c, chunk); }
        // The norm's reduction hides behind the first weights' trip from memory.
        if first_chunk == 0u { moments = measure(first_row, thread); }

        for (var r = 0u; r < BATCH; r++) {
            let input = operand(input_chunk(first_row, r, chunk, moments));
            for (var q = 0u; q < QUADS; q++) {
                sums[r * QUADS + q] += vec4(
                    product(chunks[4u * q], input),
                    product(chunks[4u * q + 1u], input),
                    product(chunks[4u * q + 2u], input),
                    product(chunks[4u * q + 3u], input),
                );
            }
        }
    }

    for (var i = 0u; i < SUMS; i++) {
        let sum = team_sum(sums[i], thread);
        if leads(thread) { team_sums[team_of(thread) * SUMS + i] = sum; }
    }
    workgroupBarrier();
    if thread.index < SUMS {
        var sum = vec4f();
        for (var team = 0u; team < team_count(thread); team++) { sum += team_sums[team * SUMS + thread.index]; }
        finish(first_row + thread.index / QUADS, first_quad + thread.index % QUADS, sum);
    }
}
