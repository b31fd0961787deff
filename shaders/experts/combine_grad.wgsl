// A pair's gradient is its token's, times the pair's weight. One workgroup per pair.
#import common/step: flat_group, row_count
#import experts/choice: USED
#import experts/mix: pair_weight

override QUADS: u32;
override THREADS: u32;

@group(0) @binding(1) var<storage> dy: array<vec4f>;             // [tokens, QUADS]
@group(0) @binding(5) var<storage, read_write> dx: array<vec4f>; // [pairs, QUADS]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let pair = flat_group(group);
    if pair >= row_count() { return; }
    for (var quad = thread; quad < QUADS; quad += THREADS) { dx[pair * QUADS + quad] = pair_weight(pair) * dy[pair / USED * QUADS + quad]; }
}
