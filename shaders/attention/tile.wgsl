// Flash attention in f32, for prefill and training: y = softmax(q kᵀ) v.
#import attention/*: ACROSS, Accumulator, THREADS, accumulate, dot_products, mask_of, scale_lines, store_lines
#import attention/output: store_lse
#import attention/products: COLUMNS, Scores, lines_of
#import attention/sinks: with_sink
#import attention/tensors: K, Q, V, Y
#import attention/tiles: TILE_HEADS, block_of, tile_of
#import common/step: LOWEST, flat_group, table

var<workgroup> exchange: array<vec4f, THREADS>; // between the threads that share lines

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if flat_group(group) >= table.tiles * TILE_HEADS { return; }
    let tile = tile_of(flat_group(group));
    let sharers = thread / ACROSS * ACROSS;

    var row_max = vec4(LOWEST);
    var row_sum = vec4f(); // of the thread's own columns
    var out: Accumulator;
    for (var index = 0u; index < tile.blocks; index++) {
        let block = block_of(tile, index);
        var scores = dot_products(vec2(Q, K), tile, block, index > 0u, thread);
        var new_max = row_max;
        /* unroll */ for (var c = 0u; c < COLUMNS; c++) {
            scores[c] = select(vec4(LOWEST), scores[c], mask_of(tile, block, c, thread));
            new_max = max(new_max, scores[c]);
        }
        exchange[thread] = new_max;
        workgroupBarrier();
        for (var i = 0u; i < ACROSS; i++) { new_max = max(new_max, exchange[sharers + i]); }

        let rescale = exp2(row_max - new_max);
        row_max = new_max;
        row_sum *= rescale;
        scale_lines(&out, rescale);
        var p: Scores;
        /* unroll */ for (var c = 0u; c < COLUMNS; c++) {
            p[c] = exp2(scores[c] - row_max);
            row_sum += p[c];
        }
        accumulate(&out, p, V, tile, block, thread);
    }

    exchange[thread] = row_sum;
    workgroupBarrier();
    row_sum = vec4f();
    for (var i = 0u; i < ACROSS; i++) { row_sum += exchange[sharers + i]; }
    let softmax = with_sink(tile.head, row_max, row_sum);
    let row_lse = softmax.row_max + log2(softmax.row_sum);
    if thread % ACROSS < 4u { store_lse(tile, lines_of(thread)[thread % 4u], row_lse[thread % 4u]); }
    store_lines(&out, softmax.rescale / softmax.row_sum, Y, tile, thread);
}
