// Reports each pick's likeliest tokens, as a merge of its slices: each round reads only the slice whose turn it is.
// One workgroup per pick.
#import common/quad: LANES
#import common/reduce: THREADS, workgroup_max
#import common/step: LOWEST, flat_group, table
#import common/subgroup_*: Thread
#import sample/outcome: Choice, outcome
#import sample/pick: SLICES, VOCAB, VOCAB_QUADS, logits, pick_of, summaries, summary_of_row

var<workgroup> heads: array<f32, (SLICES + 3u) / 4u * 4u>; // each slice's largest logit that is not yet reported

fn largest(quad: vec4f, thread: Thread) -> f32 {
    return workgroup_max(vec4(max(max(quad.x, quad.y), max(quad.z, quad.w))), thread).x;
}

// The least of all threads' numbers that are `chosen`, or else `otherwise`.
fn least(numbers: vec4u, chosen: vec4<bool>, otherwise: u32, thread: Thread) -> u32 {
    return u32(-largest(-vec4f(select(vec4(otherwise), numbers, chosen)), thread));
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let pick = flat_group(group);
    if pick >= table.picks { return; }
    let count = pick_of(pick).top;
    let row = summary_of_row(pick, 0.0, thread);
    // A thread touches only its own heads.
    for (var slice = thread.index; slice < SLICES; slice += THREADS) { heads[slice] = summaries[pick * SLICES + slice].max_logit; }

    var previous_logit = row.max_logit;
    var next_id = 0u; // among the tokens that tie with the previous one
    for (var rank = 0u; rank < count; rank++) {
        var own_head = LOWEST;
        var own_slice = SLICES - 1u;
        for (var slice = thread.index; slice < SLICES; slice += THREADS) {
            if heads[slice] > own_head { own_head = heads[slice]; own_slice = slice; }
        }
        let logit = largest(vec4(own_head), thread);
        let slice = least(vec4(own_slice), vec4(own_head == logit), SLICES - 1u, thread);

        let quad = slice * THREADS + thread.index;
        let ids = 4u * quad + LANES;
        let values = select(vec4(LOWEST), logits[pick * VOCAB_QUADS + min(quad, VOCAB_QUADS - 1u)], ids < vec4(VOCAB));
        let tied = (values == vec4(logit)) & (ids >= vec4(select(0u, next_id, logit == previous_logit)));
        let id = least(ids, tied, VOCAB - 1u, thread);
        let head = largest(select(vec4(LOWEST), values, (values < vec4(logit)) | (tied & (ids > vec4(id)))), thread);
        if thread.index == slice % THREADS { heads[slice] = head; }
        if thread.index == 0u { outcome.choices[table.picks + pick * count + rank] = Choice(id, logit - row.max_logit - log(row.total)); }
        previous_logit = logit;
        next_id = id + 1u;
    }
}
