// Summarises the logits. One workgroup per pick and slice, a thread per quad.
#import common/quad: magnitude_bits
#import common/reduce: THREADS
#import common/step: flat_group, table
#import common/subgroup_*: Thread
#import sample/pick: BUCKETS, SLICES, Summary, VOCAB, VOCAB_QUADS, empty_summary, histograms, join, logits, pick_of, rankings, summaries, workgroup_join
#import sample/scores: scores_of

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let pick = flat_group(group) / SLICES;
    if pick >= table.picks { return; }
    let rule = pick_of(pick);
    let quad = flat_group(group) % SLICES * THREADS + thread.index;

    var own = empty_summary();
    if quad < VOCAB_QUADS {
        let raw = logits[pick * VOCAB_QUADS + quad];
        let score = scores_of(pick, quad, rule);
        /* unroll */ for (var i = 0u; i < 4u; i++) {
            let broken = f32(magnitude_bits(vec4(raw[i])) >= 0x7f800000u);
            let token = Summary(raw[i], 1.0, score[i], f32(4u * quad + i), score[i], 1.0, broken);
            if 4u * quad + i < VOCAB { own = join(own, token, rule.coldness); }
        }
    }
    let summary = workgroup_join(own, rule.coldness, thread);
    if thread.index == 0u { summaries[flat_group(group)] = summary; }

    // A draw starts from an empty histogram.
    if rule.coldness == 0.0 { return; }
    if quad == 0u { atomicStore(&rankings[pick].min_p_mass, 0u); }
    for (var bucket = quad; bucket < BUCKETS; bucket += SLICES * THREADS) {
        atomicStore(&histograms[pick * BUCKETS + bucket].count, 0u);
        atomicStore(&histograms[pick * BUCKETS + bucket].mass, 0u);
    }
}
