// The TOP_K best of a token's scores, and their softmax. One workgroup per token.
// An expert's place is the number of those that beat it, so no thread waits for another's result.
#import common/quad: LANES
#import common/step: flat_group, row_count

override SCORES: u32;
override TOP_K: u32;
override THREADS: u32;

const QUADS = (SCORES + 3u) / 4u;

@group(0) @binding(1) var<storage> scores: array<vec4f>;              // [tokens, QUADS]
@group(0) @binding(20) var<storage, read_write> choice: array<vec4f>; // [tokens, TOP_K]: the expert, and its probability

var<workgroup> keys: array<vec4u, QUADS>;
var<workgroup> best: array<vec2f, (TOP_K + 1u) / 2u * 2u>; // the expert, and its score

// Integers in the order of the scores. NaN is on top, so that it reaches the result, and padding is below every score.
fn keys_of(values: vec4f, quad: u32) -> vec4u {
    let bits = bitcast<vec4u>(values);
    let ordered = select(bits | vec4(0x80000000u), ~bits, bits >= vec4(0x80000000u));
    let is_nan = (bits & vec4(0x7fffffffu)) > vec4(0x7f800000u);
    return select(vec4u(), select(ordered, vec4(0xffffffffu), is_nan), 4u * quad + LANES < vec4(SCORES));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let token = flat_group(group);
    if token >= row_count() { return; }
    for (var quad = thread; quad < QUADS; quad += THREADS) { keys[quad] = keys_of(scores[token * QUADS + quad], quad); }
    workgroupBarrier();

    for (var expert = thread; expert < SCORES; expert += THREADS) {
        let own = vec4(keys[expert / 4u][expert % 4u]);
        var ahead = vec4u();
        for (var quad = 0u; quad < QUADS; quad++) {
            // The lower number wins a tie.
            ahead += vec4u(select(keys[quad] > own, keys[quad] >= own, 4u * quad + LANES < vec4(expert)));
        }
        let place = ahead.x + ahead.y + ahead.z + ahead.w;
        if place < TOP_K { best[place] = vec2(f32(expert), scores[token * QUADS + expert / 4u][expert % 4u]); }
    }
    workgroupBarrier();

    for (var place = thread; place < TOP_K; place += THREADS) {
        var total = 0.0;
        for (var other = 0u; other < TOP_K; other++) { total += exp(best[other].y - best[0].y); }
        choice[token * TOP_K + place] = vec4(best[place].x, exp(best[place].y - best[0].y) / total, 0.0, 0.0);
    }
}
