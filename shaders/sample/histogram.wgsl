// Counts and weighs the candidates in each bucket. One workgroup per pick and slice, a thread per quad.
#import common/reduce: THREADS
#import common/step: flat_group, table
#import common/subgroup_*: Thread
#import sample/buckets: BY_MASS, CERTAIN, Candidate, Placed, bucket_of, mass_of, prefix_sum
#import sample/pick: BUCKETS, Bucketing, NO_TOKEN, Pick, SLICES, Summary, VOCAB, VOCAB_QUADS, histograms, pick_of, rankings, summary_of_row
#import sample/scores: scores_of

@group(0) @binding(5) var<storage, read_write> placed: array<Placed>; // [picks, VOCAB_QUADS]

// No token below this probability survives the filters. With top-k, top-p needs the mass of all k.
fn cutoff(rule: Pick, top: f32) -> f32 {
    var least = 1.0 / CERTAIN;
    if rule.top_k > 0u { return least; }
    if rule.top_p > 0.0 { least = max(least, (1.0 - rule.top_p) / f32(max(VOCAB - 1u, 1u))); }
    return max(least, rule.min_p * top);
}

// The buckets span only the keys that occur, so that they part even nearly equal probabilities.
fn bucketing_of(rule: Pick, row: Summary, top: f32) -> Bucketing {
    if !rule.ranked { return Bucketing(0u, VOCAB / BUCKETS + 1u); }
    let least = min(top, max(cutoff(rule, top), top * exp((row.worst - row.best) * rule.coldness)));
    return Bucketing(bitcast<u32>(top), (bitcast<u32>(top) - bitcast<u32>(least)) / BUCKETS + 2u);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let pick = flat_group(group) / SLICES;
    if pick >= table.picks { return; }
    let rule = pick_of(pick);
    if rule.coldness == 0.0 { return; }
    let quad = flat_group(group) % SLICES * THREADS + thread.index;
    let score = scores_of(pick, min(quad, VOCAB_QUADS - 1u), rule);
    let row = summary_of_row(pick, rule.coldness, thread);
    let top = min(1.0 / row.mass, 1.0);
    let odds = exp((score - row.best) * rule.coldness);
    let probabilities = min(odds * top, vec4(top));
    let bucketing = bucketing_of(rule, row, top);
    if quad == 0u { rankings[pick].bucketing = bucketing; }

    var indices = vec4(NO_TOKEN);
    var min_p_mass = 0u;
    /* unroll */ for (var i = 0u; i < 4u; i++) {
        let candidate = Candidate(4u * quad + i, probabilities[i]);
        let won = candidate.id == u32(row.winner);
        if candidate.id < VOCAB && row.broken == 0.0 && (won || candidate.probability >= cutoff(rule, top)) {
            let bucket = bucket_of(candidate, bucketing);
            indices[i] = atomicAdd(&histograms[pick * BUCKETS + bucket].count, 1u);
            atomicAdd(&histograms[pick * BUCKETS + bucket].mass, mass_of(candidate.probability));
            if won || odds[i] >= rule.min_p { min_p_mass += mass_of(candidate.probability); }
        }
    }
    if quad < VOCAB_QUADS { placed[pick * VOCAB_QUADS + quad] = Placed(probabilities, indices); }
    let in_slice = prefix_sum(vec2(0u, min_p_mass), thread.index).total[BY_MASS];
    if thread.index == 0u { atomicAdd(&rankings[pick].min_p_mass, in_slice); }
}
