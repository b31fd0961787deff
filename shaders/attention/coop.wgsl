// Flash attention on the matrix units, for prefill and training: y = softmax(q kᵀ) v, with two barriers for each block.
// Rescaling the sums takes a trip through memory. So row_max is raised only when a p would outgrow f16, which is rare
// after the first block. The scales of the keys and of the values rise likewise.
#import attention/*: Accumulator, BLOCK, THREADS, accumulate, dot_products, mask_of, scale_lines, stage, store_lines
#import attention/coop_products: Fetched, LOADS, Lines, QUADS, Worker, across_line, fetch_block, line_scores, load_lines, stage_p, worker_of
#import attention/fetch_*: scale_of
#import attention/output: store_lse
#import attention/scales: F16_LIMIT, MIN_SCALE
#import attention/sinks: with_sink
#import attention/tensors: K, Q, V, Y
#import attention/tiles: Block, TILE_HEADS, Tile, block_of, tile_of
#import common/step: LOWEST, flat_group, table

const KEYS = 0u;
const VALUES = 1u;
const HEADROOM = 4.0; // a scale that has to rise goes this much further

struct Shared {
    @align(16) scales: array<atomic<u32>, 2>, // These are the keys' scale and the values' scale, as f32 bits.
    overflow: atomic<u32>,                    // the latest block in which a p outgrew f16
}

var<workgroup> shared_state: Shared;

fn raise_scale(staged: u32, fetched: Fetched, scale: f32) {
    var needed = 0.0;
    /* unroll */ for (var i = 0u; i < LOADS; i++) { needed = max(needed, scale_of(fetched[i])); }
    if needed > scale { atomicMax(&shared_state.scales[staged], bitcast<u32>(needed * HEADROOM)); }
}

fn raised_scale(staged: u32) -> f32 {
    return bitcast<f32>(atomicLoad(&shared_state.scales[staged]));
}

fn masked_scores(tile: Tile, block: Block, scale: f32, me: Worker, quad: u32) -> vec4f {
    return select(vec4(LOWEST), line_scores(me, quad) * scale, mask_of(tile, block, me, quad));
}

// Stages p = exp2(scores − row_max), and returns the sum of the thread's own.
// The sum is of the rounded p, so that y is a true mean of the values. The gradient's dp − dy·y relies on that.
fn put_p(tile: Tile, block: Block, scale: f32, row_max: f32, me: Worker) -> f32 {
    var sum = vec4f();
    /* unroll */ for (var i = 0u; i < QUADS; i++) {
        let p = exp2(masked_scores(tile, block, scale, me, me.quad + i) - row_max);
        stage_p(me, me.quad + i, p);
        sum += vec4f(vec4<f16>(p));
    }
    return (sum.x + sum.y) + (sum.z + sum.w);
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    if flat_group(group) >= table.tiles * TILE_HEADS { return; }
    let tile = tile_of(flat_group(group));
    let me = worker_of(thread, subgroup);
    if thread < 2u { atomicStore(&shared_state.scales[thread], bitcast<u32>(MIN_SCALE)); }
    if thread == 0u { atomicStore(&shared_state.overflow, 0u); }

    var keys = fetch_block(K, tile, 0u, me);
    var values = fetch_block(V, tile, 0u, me);
    var q: Lines;
    let q_scale = load_lines(&q, Q, tile, me);
    raise_scale(KEYS, keys, MIN_SCALE);
    workgroupBarrier();
    var k_scale = raised_scale(KEYS);
    stage(KEYS, keys, k_scale, me);
    keys = fetch_block(K, tile, 1u, me);
    workgroupBarrier();

    var row_max = LOWEST;
    var row_sum = 0.0; // of the thread's own columns
    var v_scale = MIN_SCALE;
    var out: Accumulator;
    for (var index = 0u; index < tile.blocks; index++) {
        let block = block_of(tile, index);
        let score_scale = q_scale * k_scale;
        dot_products(&q, KEYS, me);
        raise_scale(KEYS, keys, k_scale);
        raise_scale(VALUES, values, v_scale);
        workgroupBarrier();

        // This block's values and the next one's keys are staged while no product reads either.
        let new_v_scale = raised_scale(VALUES);
        k_scale = raised_scale(KEYS);
        stage(VALUES, values, new_v_scale, me);
        stage(KEYS, keys, k_scale, me);
        values = fetch_block(V, tile, index + 1u, me);
        keys = fetch_block(K, tile, index + 2u, me);
        var p_sum = 0.0;
        if index > 0u { p_sum = put_p(tile, block, score_scale, row_max, me); }
        if p_sum > F16_LIMIT { atomicStore(&shared_state.overflow, index); }
        workgroupBarrier();

        // All threads take this branch together, and the first block always does. If a line's window starts later, its
        // maximum stays LOWEST. Its first key then overflows, and the rescale by zero drops what it had summed.
        if atomicLoad(&shared_state.overflow) == index || new_v_scale != v_scale {
            var maxima = vec4(row_max);
            for (var quad = 0u; quad < BLOCK / 4u; quad++) { maxima = max(maxima, masked_scores(tile, block, score_scale, me, quad)); }
            let new_max = max(max(maxima.x, maxima.y), max(maxima.z, maxima.w));
            let rescale = exp2(row_max - new_max);
            row_max = new_max;
            row_sum *= rescale;
            p_sum = put_p(tile, block, score_scale, row_max, me);
            if index > 0u { scale_lines(&out, rescale * (v_scale / new_v_scale), me); }
            v_scale = new_v_scale;
            workgroupBarrier();
        }
        row_sum += p_sum;
        accumulate(&out, VALUES, me);
    }

    let softmax = with_sink(tile.head, vec4(row_max), vec4(across_line(row_sum, me).y));
    if me.quad == 0u { store_lse(tile, me.line, softmax.row_max.x + log2(softmax.row_sum.x)); }
    store_lines(&out, v_scale * softmax.rescale.x / softmax.row_sum.x, Y, tile, me);
}
