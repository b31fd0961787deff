// Attention's gradients on the matrix units.
// All of a tile's blocks are staged on one scale, which is found first, so the sums are never rescaled.
#import attention/*: Accumulator, BLOCK, THREADS, accumulate, dot_products, mask_of, stage, store_lines
#import attention/coop_products: DEEP, Lines, QUADS, WIDE, Worker, add_dot_products, fetch_block, line_quad, line_scores, load_lines, load_p, stage_p, store_sums, worker_of
#import attention/fetch_halves: scale_at
#import attention/heads: HEAD_SIZE
#import attention/scales: F16_LIMIT
#import attention/tensors: V
#import attention/tiles: BLOCK_HEADS, KEY_TILES, TILE_HEADS, Tile, block_of, row_at, slot_at, tile_of
#import backward/attention_grads: BLOCK_DP, BLOCK_QK, DQK_SCALE, TILE_DP, TILE_QK, WITH_DQK, WITH_DV, probabilities, stats_at
#import common/step: flat_group, table
#import matmul/coop_*: Sums

override RELOADS_DP: bool; // registers cannot hold both tensors of the tile, so dp's is loaded again for each block

const QK = 0u;
const DP = 1u;

var<workgroup> largest: array<atomic<u32>, 4>;
var<workgroup> block_stats: array<vec2f, BLOCK>; // With KEY_TILES, this holds the lse and delta of each query in the block.

// The largest scales of the blocks' two tensors, and the largest delta that the thread's line meets.
fn largest_in_blocks(tile: Tile, me: Worker) -> vec3f {
    if me.thread < 3u { atomicStore(&largest[me.thread], 0u); }
    workgroupBarrier();
    var bits = vec3u();
    for (var index = me.thread / BLOCK; index < BLOCK_HEADS * tile.blocks; index += THREADS / BLOCK) {
        let block = block_of(tile, index);
        let row = slot_at(tile, block, me.thread % BLOCK);
        let delta = stats_at(tile, block, me.line, me.thread % BLOCK).y;
        let found = vec3(scale_at(BLOCK_QK, row, block.head), scale_at(BLOCK_DP, row, block.head), abs(delta));
        bits = max(bits, bitcast<vec3u>(found));
    }
    /* unroll */ for (var i = 0u; i < 3u; i++) { atomicMax(&largest[i], bits[i]); }
    workgroupBarrier();
    return bitcast<vec3f>(vec3(atomicLoad(&largest[0]), atomicLoad(&largest[1]), atomicLoad(&largest[2])));
}

// The lse and the delta for a quad of the thread's line, which are `own` where the lines are queries.
fn stats_of(own: vec2f, quad: u32) -> mat2x4f {
    if !KEY_TILES { return mat2x4(own.xxxx, own.yyyy); }
    let at = 4u * quad;
    return transpose(mat4x2(block_stats[at], block_stats[at + 1u], block_stats[at + 2u], block_stats[at + 3u]));
}

// Computes dp as dot_products does, but reloads the tile's tensor through workgroup memory, a piece at a time.
fn reloaded_dp(tile: Tile, line_scale: f32, me: Worker) {
    var sums: array<Sums, WIDE>;
    /* unroll */ for (var d = 0u; d < DEEP; d++) {
        if d % WIDE == 0u {
            workgroupBarrier();
            /* unroll */ for (var i = 0u; i < QUADS; i++) {
                stage_p(me, me.quad + i, line_quad(TILE_DP, tile, me, d / WIDE * QUADS + i) * (1.0 / line_scale));
            }
            workgroupBarrier();
        }
        add_dot_products(&sums, load_p(me, d % WIDE), DP, d);
    }
    /* unroll */ for (var j = 0u; j < WIDE; j++) { store_sums(sums[j], me, j); }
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

    var fetched = fetch_block(BLOCK_QK, tile, 0u, me);
    var own_stats = stats_at(tile, block_of(tile, 0u), me.line, thread % BLOCK);
    let found = largest_in_blocks(tile, me);
    let block_scales = found.xy;
    var qk_lines: Lines;
    var dp_lines: Lines;
    let score_scale = load_lines(&qk_lines, TILE_QK, tile, me) * block_scales[QK];
    var dp_line_scale = scale_at(TILE_DP, row_at(tile, me.line), tile.head);
    if WITH_DQK && !RELOADS_DP { dp_line_scale = load_lines(&dp_lines, TILE_DP, tile, me); }
    let dp_scale = dp_line_scale * block_scales[DP];
    // |ds| ≤ |dp| + |delta|, and each of dp's terms is at most F16_LIMIT².
    let ds_scale = f32(HEAD_SIZE) * F16_LIMIT * dp_scale + select(abs(own_stats.y), found.z, KEY_TILES) / F16_LIMIT;

    var dqk_sums: Accumulator;
    var dv_sums: Accumulator;
    for (var index = 0u; index < BLOCK_HEADS * tile.blocks; index++) {
        let block = block_of(tile, index);
        stage(QK, fetched, block_scales[QK], me);
        fetched = fetch_block(BLOCK_DP, tile, index, me);
        if KEY_TILES && thread < BLOCK {
            block_stats[thread] = own_stats;
            own_stats = stats_at(tile, block_of(tile, index + 1u), 0u, thread);
        }
        workgroupBarrier();
        dot_products(&qk_lines, QK, me);
        workgroupBarrier();

        var p: array<vec4f, QUADS>;
        /* unroll */ for (var i = 0u; i < QUADS; i++) {
            let quad = me.quad + i;
            p[i] = probabilities(line_scores(me, quad) * score_scale, stats_of(own_stats, quad)[0], mask_of(tile, block, me, quad));
            if WITH_DV { stage_p(me, quad, p[i] * F16_LIMIT); }
        }
        stage(DP, fetched, block_scales[DP], me);
        fetched = fetch_block(BLOCK_QK, tile, index + 1u, me);
        workgroupBarrier();
        if WITH_DV { accumulate(&dv_sums, DP, me); }

        if WITH_DQK {
            if RELOADS_DP { reloaded_dp(tile, dp_line_scale, me); } else { dot_products(&dp_lines, DP, me); }
            workgroupBarrier();
            /* unroll */ for (var i = 0u; i < QUADS; i++) {
                let dp = line_scores(me, me.quad + i) * dp_scale;
                let ds = p[i] * (dp - stats_of(own_stats, me.quad + i)[1]);
                stage_p(me, me.quad + i, ds * (1.0 / ds_scale));
            }
            workgroupBarrier();
            accumulate(&dqk_sums, QK, me);
            workgroupBarrier();
        }
    }

    if WITH_DQK { store_lines(&dqk_sums, ds_scale * block_scales[QK] * DQK_SCALE, TILE_QK, tile, me); }
    if WITH_DV { store_lines(&dv_sums, block_scales[DP] / F16_LIMIT, V, tile, me); }
}
