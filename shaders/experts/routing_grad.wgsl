// With g = scale * dot(dy, y) for each of a token's pairs, the gradient for its scores is p (g - sum(p g)), and its share
// of the scale's gradient is p * dot(dy, y). Both are zero for the other experts. One workgroup per token.
#import common/quad: LANES
#import common/reduce: THREADS, workgroup_sum
#import common/step: flat_group, row_count
#import common/subgroup_*: Thread
#import experts/choice: USED, expert_of, probability_of
#import experts/mix: pair_weight

override SCORES: u32;
override WIDTH: u32;
override OF_SCALE: bool;

const QUADS = (WIDTH + 3u) / 4u;
const SCORE_QUADS = (SCORES + 3u) / 4u;

@group(0) @binding(1) var<storage> dy: array<vec4f>;             // [tokens, QUADS]
@group(0) @binding(2) var<storage> results: array<vec4f>;        // [pairs, QUADS]
@group(0) @binding(5) var<storage, read_write> dx: array<vec4f>; // [tokens, SCORE_QUADS]

var<workgroup> shares: array<f32, (USED + 3u) / 4u * 4u>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let token = flat_group(group);
    if token >= row_count() { return; }
    var mean = 0.0;
    for (var slot = 0u; slot < USED; slot++) {
        let pair = token * USED + slot;
        var products = vec4f();
        for (var quad = thread.index; quad < QUADS; quad += THREADS) {
            products += select(vec4f(), dy[token * QUADS + quad] * results[pair * QUADS + quad], 4u * quad + LANES < vec4(WIDTH));
        }
        let share = dot(workgroup_sum(products, thread), vec4(1.0)) * select(pair_weight(pair), probability_of(pair), OF_SCALE);
        if !OF_SCALE { mean += share; }
        if thread.index == 0u { shares[slot] = share; }
    }
    workgroupBarrier();

    for (var quad = thread.index; quad < SCORE_QUADS; quad += THREADS) {
        var gradient = vec4f();
        for (var slot = 0u; slot < USED; slot++) {
            let pair = token * USED + slot;
            gradient = select(gradient, vec4(shares[slot] - probability_of(pair) * mean), 4u * quad + LANES == vec4(expert_of(pair)));
        }
        dx[token * SCORE_QUADS + quad] = gradient;
    }
}
