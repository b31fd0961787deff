// loss = weight * (log Σ exp(logits) − logits[target]), and in the logits' place their gradient,
// weight * (softmax(logits) − one_hot(target)). One workgroup per row of a slice, whose table lists targets and weights.
override VOCAB: u32;

const VOCAB_QUADS = (VOCAB + 3u) / 4u;

@group(0) @binding(4) var<storage, read_write> losses: array<f32>;   // [rows]
@group(0) @binding(5) var<storage, read_write> logits: array<vec4f>; // [rows, VOCAB_QUADS]

fn logits_of(row: u32, quad: u32) -> vec4f {
    return select(vec4(LOWEST), logits[row * VOCAB_QUADS + quad], 4u * quad + LANES < vec4(VOCAB));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    let wanted = table.words[2u * row];
    let weight = real_at(2u * row + 1u);

    var peaks = vec4(LOWEST);
    for (var quad = thread.index; quad < VOCAB_QUADS; quad += THREADS) { peaks = max(peaks, logits_of(row, quad)); }
    peaks = workgroup_max(peaks, thread);
    let peak = max(max(peaks.x, peaks.y), max(peaks.z, peaks.w));
    var totals = vec4f();
    for (var quad = thread.index; quad < VOCAB_QUADS; quad += THREADS) { totals += exp(logits_of(row, quad) - peak); }
    let total = dot(workgroup_sum(totals, thread), vec4(1.0));

    for (var quad = thread.index; quad < VOCAB_QUADS; quad += THREADS) {
        let shifted = logits_of(row, quad) - peak;
        if quad == wanted / 4u { losses[row] = weight * (log(total) - shifted[wanted % 4u]); }
        logits[row * VOCAB_QUADS + quad] = weight * (exp(shifted) / total - vec4f(4u * quad + LANES == vec4(wanted)));
    }
}
