// loss = weight * (log Σ exp(logits) − logits[target]), and the logits' gradient, weight * (softmax(logits) − one_hot(target)).
// One workgroup per row of a slice, whose table lists targets and weights. A loss_*.wgsl stores the gradient.
#import backward/loss_*: GRADIENT_QUADS, gradient_factor, store_gradient
#import common/quad: LANES
#import common/reduce: THREADS, workgroup_max, workgroup_sum
#import common/step: LOWEST, flat_group, real_at, row_count, table
#import common/subgroup_*: Thread

override VOCAB: u32;

const VOCAB_QUADS = (VOCAB + 3u) / 4u;

@group(0) @binding(4) var<storage, read_write> losses: array<f32>;   // [rows]
@group(0) @binding(5) var<storage, read_write> logits: array<vec4f>; // [rows, VOCAB_QUADS]

fn logits_of(row: u32, quad: u32) -> vec4f {
    return select(vec4(LOWEST), logits[row * VOCAB_QUADS + min(quad, VOCAB_QUADS - 1u)], 4u * quad + LANES < vec4(VOCAB));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    let wanted = table.words[2u * row];
    let weight = real_at(2u * row + 1u);

    // The online softmax: one pass finds both the maximum and the total.
    var own_max = LOWEST;
    var totals = vec4f();
    for (var quad = thread.index; quad < VOCAB_QUADS; quad += THREADS) {
        let four = logits_of(row, quad);
        let new_max = max(own_max, max(max(four.x, four.y), max(four.z, four.w)));
        totals = totals * exp(own_max - new_max) + exp(four - new_max);
        own_max = new_max;
    }
    let row_max = workgroup_max(vec4(own_max), thread).x;
    let total = dot(workgroup_sum(totals * exp(own_max - row_max), thread), vec4(1.0));

    let factor = gradient_factor(row, weight, thread.index);
    for (var quad = thread.index; quad < GRADIENT_QUADS; quad += THREADS) {
        let shifted = logits_of(row, quad) - row_max;
        if quad == wanted / 4u { losses[row] = weight * (log(total) - shifted[wanted % 4u]); }
        store_gradient(row, quad, factor * (exp(shifted) / total - vec4f(4u * quad + LANES == vec4(wanted))));
    }
}
