// Chooses each pick's token, as graph::Sampling describes. One workgroup per pick. This is a step's last dispatch.
#import common/history: history
#import common/reduce: THREADS
#import common/step: flat_group, row_of, table
#import common/subgroup_*: Thread
#import sample/buckets: BY_COUNT, BY_MASS, CERTAIN, buckets_of
#import sample/outcome: Choice, outcome
#import sample/pick: NO_TOKEN, Pick, VOCAB, VOCAB_QUADS, logits, pick_of, rankings, summary_of_row
#import sample/rank: Crossing, first_past

const TOP_K = 0u;
const TOP_P = 1u;
const UNIFORM = 2u;

fn draw(pick: u32, rule: Pick, thread: u32) -> u32 {
    let buckets = buckets_of(pick, thread);
    let min_p_mass = atomicLoad(&rankings[pick].min_p_mass);
    var kept = buckets.prefix.total[BY_MASS];
    var whole = select(CERTAIN, f32(kept), rule.top_k > 0u);
    var found = Crossing();
    // One loop for the three searches, so that the compiler inlines `first_past` once.
    for (var stage = select(TOP_P, TOP_K, rule.top_k > 0u); stage <= UNIFORM; stage++) {
        if stage == TOP_P && rule.top_p == 0.0 { continue; }
        if stage == UNIFORM { kept = min(kept, min_p_mass); }
        let mass = min(u32(select(rule.top_p * whole, rule.uniform * f32(kept), stage == UNIFORM)), kept - 1u);
        let count = min(rule.top_k, buckets.prefix.total[BY_COUNT]) - 1u;
        found = first_past(pick, buckets, select(BY_MASS, BY_COUNT, stage == TOP_K), select(mass, count, stage == TOP_K), thread);
        kept = found.before.y + found.own.y;
        whole = f32(kept);
    }
    return found.member;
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
    history[row_of(rule.row).slot].picked = token;
    let logprob = logits[pick * VOCAB_QUADS + token / 4u][token % 4u] - row.max_logit - log(row.total);
    outcome.choices[pick] = Choice(select(token, NO_TOKEN, row.broken != 0.0), logprob);
}
