// Attention's gradients in f32.
#import attention/*: Accumulator, THREADS, accumulate, dot_products, mask_of, store_lines
#import attention/products: COLUMNS, Scores, column_of, lines_of
#import attention/tensors: DY, V
#import attention/tiles: BLOCK_HEADS, TILE_HEADS, block_of, tile_of
#import backward/attention_grads: BLOCK_DP, BLOCK_QK, DQK_SCALE, TILE_DP, TILE_QK, WITH_DQK, WITH_DV, probabilities, stats_at
#import common/step: flat_group, table

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if flat_group(group) >= table.tiles * TILE_HEADS { return; }
    let tile = tile_of(flat_group(group));
    let lines = lines_of(thread);

    var dqk_sums: Accumulator;
    var dv_sums: Accumulator;
    for (var index = 0u; index < BLOCK_HEADS * tile.blocks; index++) {
        let block = block_of(tile, index);
        var lse: Scores;
        var delta: Scores;
        /* unroll */ for (var i = 0u; i < 4u * COLUMNS; i++) {
            let found = stats_at(tile, block, lines[i % 4u], column_of(i / 4u, thread));
            lse[i / 4u][i % 4u] = found.x;
            delta[i / 4u][i % 4u] = found.y;
        }

        var p = dot_products(vec2(TILE_QK, BLOCK_QK), tile, block, false, thread);
        /* unroll */ for (var c = 0u; c < COLUMNS; c++) { p[c] = probabilities(p[c], lse[c], mask_of(tile, block, c, thread)); }
        if WITH_DV {
            workgroupBarrier();
            accumulate(&dv_sums, p, DY, tile, block, thread);
        }
        if WITH_DQK {
            let dp = dot_products(vec2(TILE_DP, BLOCK_DP), tile, block, false, thread);
            var ds: Scores;
            /* unroll */ for (var c = 0u; c < COLUMNS; c++) { ds[c] = p[c] * (dp[c] - delta[c]); }
            workgroupBarrier();
            accumulate(&dqk_sums, ds, BLOCK_QK, tile, block, thread);
        }
    }

    if WITH_DQK { store_lines(&dqk_sums, vec4(DQK_SCALE), TILE_QK, tile, thread); }
    if WITH_DV { store_lines(&dv_sums, vec4(1.0), V, tile, thread); }
}
