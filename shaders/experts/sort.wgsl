// Groups the pairs by expert, and cuts each group into tiles of TILE_ROWS. One workgroup per expert.
// Each counts the pairs of all the experts for itself, which takes less time than a second dispatch.
#import common/step: flat_group, row_count
#import experts/choice: expert_of
#import experts/lists: EXPERTS, FIRST_TILES_AT, PAIRS_AT, STARTS_AT, tiles_at

override TILE_ROWS: u32;

const THREADS = 256u;

@group(0) @binding(22) var<storage, read_write> new_lists: array<u32>;

var<workgroup> counts: array<atomic<u32>, (EXPERTS + 3u) / 4u * 4u>;
var<workgroup> found: array<u32, THREADS>; // the pairs of this expert among each thread's

fn tiles_for(pairs: u32) -> u32 { return (pairs + TILE_ROWS - 1u) / TILE_ROWS; }

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let expert = flat_group(group);
    for (var other = thread; other < EXPERTS; other += THREADS) { atomicStore(&counts[other], 0u); }
    workgroupBarrier();
    var own = 0u;
    for (var pair = thread; pair < row_count(); pair += THREADS) {
        atomicAdd(&counts[expert_of(pair)], 1u);
        own += u32(expert_of(pair) == expert);
    }
    found[thread] = own;
    workgroupBarrier();

    var start = 0u;
    var first_tile = 0u;
    for (var other = 0u; other < expert; other++) {
        let pairs = atomicLoad(&counts[other]);
        start += pairs;
        first_tile += tiles_for(pairs);
    }
    let tiles = tiles_for(atomicLoad(&counts[expert]));
    for (var tile = thread; tile < tiles; tile += THREADS) { new_lists[tiles_at() + first_tile + tile] = expert; }
    if thread == 0u {
        new_lists[STARTS_AT + expert] = start;
        new_lists[FIRST_TILES_AT + expert] = first_tile;
        if expert == EXPERTS - 1u {
            new_lists[STARTS_AT + EXPERTS] = row_count();
            new_lists[FIRST_TILES_AT + EXPERTS] = first_tile + tiles;
        }
    }

    // The threads take their places in turn, so the order is the same on every run.
    if own == 0u { return; }
    var place = start;
    for (var other = 0u; other < thread; other++) { place += found[other]; }
    for (var pair = thread; pair < row_count(); pair += THREADS) {
        if expert_of(pair) == expert {
            new_lists[PAIRS_AT + place] = pair;
            place++;
        }
    }
}
