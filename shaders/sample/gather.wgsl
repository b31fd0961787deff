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
    let odds = exp((scores_of(pick, min(quad, VOCAB_QUADS - 1u), rule.penalty) - row.best) * rule.coldness);
    let probabilities = min(odds / row.mass, vec4(1.0));

    var slots = vec4(NO_TOKEN);
    for (var i = 0u; i < 4u; i++) {
        let won = ids[i] == u32(row.winner);
        if ids[i] < VOCAB && (won || probabilities[i] >= cutoff(rule, rule.min_p / row.mass)) {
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
