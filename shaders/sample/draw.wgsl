// Chooses each pick's token, as graph::Sampling describes. One workgroup per pick. This is a step's last dispatch.
struct Choice { token: u32, logprob: f32 }

struct Outcome {
    serial: u32, // proof that the step ran to its end: Metal may not report a failure
    choices: array<Choice>,
}

@group(0) @binding(6) var<storage, read_write> outcome: Outcome;

var<workgroup> tally: vec3u;

fn draw(pick: u32, rule: Pick, thread: u32) -> u32 {
    if thread == 0u {
        tally = vec3(atomicLoad(&tallies[pick].count), atomicLoad(&tallies[pick].mass), atomicLoad(&tallies[pick].min_p_mass));
    }
    let gathered = workgroupUniformLoad(&tally);
    var kept = gathered.y;
    var whole = CERTAIN;
    if rule.top_k > 0u && rule.top_k < gathered.x {
        kept = mass_through(first_past(pick, true, BY_COUNT, rule.top_k - 1u, thread));
        whole = f32(kept);
    }
    if rule.top_p > 0.0 {
        kept = mass_through(first_past(pick, true, BY_MASS, min(u32(rule.top_p * whole), kept - 1u), thread));
    }
    kept = min(kept, gathered.z);
    return first_past(pick, rule.ranked, BY_MASS, min(u32(rule.coin * f32(kept)), kept - 1u), thread).member;
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let pick = flat_group(group);
    if pick == 0u && thread.index == 0u { outcome.serial = table.serial; }
    if pick >= table.picks { return; }
    let rule = pick_of(pick);
    let row = summary_of_row(pick, rule.coldness, thread);

    var token = select(rule.scored, u32(row.winner), rule.scored == NO_TOKEN);
    if rule.coldness > 0.0 && row.broken == 0.0 { token = draw(pick, rule, thread.index); }
    if thread.index != 0u { return; }

    // Steps in flight will feed this token, so it must be a valid one even when the logits are not.
    token = min(token, VOCAB - 1u);
    history[row_of(rule.row).cell].picked = token;
    let logprob = logits[pick * VOCAB_QUADS + token / 4u][token % 4u] - row.peak - log(row.total);
    outcome.choices[pick] = Choice(select(token, NO_TOKEN, row.broken != 0.0), logprob);
}
