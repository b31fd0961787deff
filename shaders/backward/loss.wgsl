// loss = weight * (log Σ exp(logits) − logits[target]), and the logits' gradient, weight * (softmax(logits) − one_hot(target)).
// One workgroup per row of a slice, whose table lists targets and weights. A loss_*.wgsl stores the gradient.
#import backward/loss_*: GRADIENT_QUADS, gradient_factor, store_gradient
#import common/activation: Activation, activate, activation_slope
#import common/quad: LANES
#import common/reduce: THREADS, workgroup_max, workgroup_sum
#import common/step: LOWEST, flat_group, real_at, row_count, table
#import common/subgroup_*: Thread

override VOCAB: u32;
override SOFT_CAP: Activation; // The logits pass through it first. Its slope is at most 1.

const VOCAB_QUADS = (VOCAB + 3u) / 4u;

@group(0) @binding(4) var<storage, read_write> losses: array<f32>;   // [rows]
@group(0) @binding(5) var<storage, read_write> logits: array<vec4f>; // [rows, VOCAB_QUADS]

fn uncapped(row: u32, quad: u32) -> vec4f {
    return select(vec4f(), logits[row * VOCAB_QUADS + min(quad, VOCAB_QUADS - 1u)], 4u * quad + LANES < vec4(VOCAB));
}

fn capped(raw: vec4f, quad: u32) -> vec4f {
    return select(vec4(LOWEST), activate(raw, SOFT_CAP), 4u * quad + LANES < vec4(VOCAB));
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
        let four = capped(uncapped(row, quad), quad);
        let new_max = max(own_max, max(max(four.x, four.y), max(four.z, four.w)));
        totals = totals * exp(own_max - new_max) + exp(four - new_max);
        own_max = new_max;
    }
    let row_max = workgroup_max(vec4(own_max), thread).x;
    let total = dot(workgroup_sum(totals * exp(own_max - row_max), thread), vec4(1.0));

    let factor = gradient_factor(row, weight, thread.index);
    for (var quad = thread.index; quad < GRADIENT_QUADS; quad += THREADS) {
        let raw = uncapped(row, quad);
        let shifted = capped(raw, quad) - row_max;
        if quad == wanted / 4u { losses[row] = weight * (log(total) - shifted[wanted % 4u]); }
        let difference = exp(shifted) / total - vec4f(4u * quad + LANES == vec4(wanted));
        store_gradient(row, quad, factor * difference * activation_slope(raw, SOFT_CAP));
    }
}
