// The sum of a token's pairs, with their weights or without. One workgroup per token.
#import common/step: flat_group, row_count
#import experts/choice: USED
#import experts/mix: pair_weight
#import output/*: emit

override WEIGHTED: bool;
override QUADS: u32;
override THREADS: u32;

@group(0) @binding(1) var<storage> results: array<vec4f>; // [pairs, QUADS]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let token = flat_group(group);
    if token >= row_count() { return; }
    for (var quad = thread; quad < QUADS; quad += THREADS) {
        var sum = vec4f();
        for (var slot = 0u; slot < USED; slot++) {
            let pair = token * USED + slot;
            var term = results[pair * QUADS + quad];
            if WEIGHTED { term *= pair_weight(pair); }
            sum += term;
        }
        emit(token, quad, sum);
    }
}
