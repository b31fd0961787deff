// Lists the tokens that could be drawn, usually a small part of the vocabulary. One workgroup per pick and slice.
var<workgroup> local: Tally;
var<workgroup> first_slot: u32;

// No token below this probability survives the filters. With top-k, top-p needs the mass of all k.
fn cutoff(rule: Pick, min_p_floor: f32) -> f32 {
    var least = 1.0 / CERTAIN;
    if rule.top_k > 0u { return least; }
    if rule.top_p > 0.0 { least = max(least, (1.0 - rule.top_p) / f32(max(VOCAB - 1u, 1u))); }
    return max(least, min_p_floor);
}

// A score that at least k tokens reach: the k-th largest of the slices' best, if there are that many slices.
fn top_k_floor(pick: u32, k: u32, thread: Thread) -> f32 {
    if k == 0u || k > SLICES { return LOWEST; }
    var least = LOWEST;
    for (var slice = thread.index; slice < SLICES; slice += THREADS) {
        let best = summaries[pick * SLICES + slice].best;
        var rank = 0u;
        for (var other = 0u; other < SLICES; other++) { rank += u32(summaries[pick * SLICES + other].best >= best); }
        if rank >= k { least = max(least, best); }
    }
    return workgroup_max(vec4(least), thread).x;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let pick = flat_group(group) / SLICES;
    if pick >= table.picks { return; }
    let rule = pick_of(pick);
    if rule.coldness == 0.0 { return; }
    if thread.index == 0u {
        atomicStore(&local.count, 0u);
        atomicStore(&local.mass, 0u);
        atomicStore(&local.min_p_mass, 0u);
    }
    let row = summary_of_row(pick, rule.coldness, thread);
    let quad = flat_group(group) % SLICES * THREADS + thread.index;
    let ids = 4u * quad + LANES;
    let score = scores_of(pick, min(quad, VOCAB_QUADS - 1u), rule);
    let in_top_k = score >= vec4(top_k_floor(pick, rule.top_k, thread));
    let odds = exp((score - row.best) * rule.coldness);
    let probabilities = min(odds / row.mass, vec4(1.0));

    var slots = vec4(NO_TOKEN);
    for (var i = 0u; i < 4u; i++) {
        let won = ids[i] == u32(row.winner);
        if ids[i] < VOCAB && (won || (in_top_k[i] && probabilities[i] >= cutoff(rule, rule.min_p / row.mass))) {
            slots[i] = atomicAdd(&local.count, 1u);
            atomicAdd(&local.mass, mass_of(probabilities[i]));
            if won || odds[i] >= rule.min_p { atomicAdd(&local.min_p_mass, mass_of(probabilities[i])); }
        }
    }
    workgroupBarrier();
    if thread.index == 0u {
        first_slot = atomicAdd(&tallies[pick].count, atomicLoad(&local.count));
        atomicAdd(&tallies[pick].mass, atomicLoad(&local.mass));
        atomicAdd(&tallies[pick].min_p_mass, atomicLoad(&local.min_p_mass));
    }
    workgroupBarrier();
    for (var i = 0u; i < 4u; i++) {
        if slots[i] != NO_TOKEN { candidates[pick * VOCAB + first_slot + slots[i]] = Candidate(ids[i], probabilities[i]); }
    }
}
