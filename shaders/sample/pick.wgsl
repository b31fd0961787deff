// What the sampling kernels share. They run in the order steer, scan, gather, top, draw; plain greedy needs only scan and draw.
override VOCAB: u32;
override NO_TOKEN: u32;

const VOCAB_QUADS = (VOCAB + 3u) / 4u;
const SLICES = (VOCAB_QUADS + THREADS - 1u) / THREADS;
// Probabilities are summed as integers, so that the order of the additions does not matter.
const CERTAIN = 2147483648.0;

struct Pick {
    row: u32,
    scored: u32,   // the token to take, or NO_TOKEN
    coldness: f32, // 1 / temperature; 0 when nothing is drawn
    top_k: u32,
    top_p: f32,    // 0 when off, as top_k and min_p are
    min_p: f32,
    penalty: f32,
    coin: f32,
    ranked: bool,  // by probability; otherwise by id
    top: u32,      // how many of the likeliest tokens to report
    steer_at: u32, // in the table; 0 if the scores are the logits
}

// Of a set of logits. A score is a logit after the penalties, the bias and the mask.
struct Summary {
    peak: f32,   // the largest logit
    total: f32,  // Σ exp(logit − peak)
    best: f32,   // the largest score
    winner: f32, // the lowest id that has it
    mass: f32,   // Σ exp((score − best) / temperature)
    broken: f32, // 1 if a logit is not finite
}

const NOTHING = Summary(LOWEST, 0.0, LOWEST, f32(VOCAB), 0.0, 0.0);

struct Tally { count: atomic<u32>, mass: atomic<u32>, min_p_mass: atomic<u32> }
struct Candidate { id: u32, probability: f32 }

@group(0) @binding(1) var<storage> logits: array<vec4f>;                     // [picks, VOCAB_QUADS]
@group(0) @binding(2) var<storage, read_write> scores: array<vec4f>;         // [picks, VOCAB_QUADS], if steered
@group(0) @binding(3) var<storage, read_write> summaries: array<Summary>;    // [picks, SLICES]
@group(0) @binding(4) var<storage, read_write> tallies: array<Tally>;        // [picks]
@group(0) @binding(5) var<storage, read_write> candidates: array<Candidate>; // [picks, VOCAB], in any order

fn pick_of(pick: u32) -> Pick {
    let at = table.picks_at + pick * PICK_WORDS;
    return Pick(
        table.words[at], table.words[at + 1u], real_at(at + 2u), table.words[at + 3u], real_at(at + 4u),
        real_at(at + 5u), real_at(at + 6u), real_at(at + 7u), table.words[at + 8u] != 0u,
        table.words[at + 9u], table.words[at + 10u],
    );
}

fn scores_of(pick: u32, quad: u32, rule: Pick) -> vec4f {
    if rule.steer_at == 0u { return logits[pick * VOCAB_QUADS + quad]; }
    return scores[pick * VOCAB_QUADS + quad];
}

fn mass_of(probability: f32) -> u32 {
    return u32(round(probability * CERTAIN));
}

fn join(a: Summary, b: Summary, coldness: f32) -> Summary {
    let peak = max(a.peak, b.peak);
    let best = max(a.best, b.best);
    let sums = rebased(a, peak, best, coldness) + rebased(b, peak, best, coldness);
    return Summary(peak, sums.x, best, min(claim(a, best), claim(b, best)), sums.y, max(a.broken, b.broken));
}

// The same over all threads' summaries.
fn workgroup_join(own: Summary, coldness: f32, thread: Thread) -> Summary {
    let most = workgroup_max(vec4(own.peak, own.best, own.broken, 0.0), thread);
    let sums = workgroup_sum(rebased(own, most.x, most.y, coldness).xyxy, thread);
    let winner = -workgroup_max(vec4(-claim(own, most.y)), thread).x;
    return Summary(most.x, sums.x, most.y, winner, sums.y, most.z);
}

fn rebased(summary: Summary, peak: f32, best: f32, coldness: f32) -> vec2f {
    return vec2(summary.total * exp(summary.peak - peak), summary.mass * exp((summary.best - best) * coldness));
}

fn claim(summary: Summary, best: f32) -> f32 {
    return select(f32(VOCAB), summary.winner, summary.best == best);
}

fn summary_of_row(pick: u32, coldness: f32, thread: Thread) -> Summary {
    var own = NOTHING;
    for (var slice = thread.index; slice < SLICES; slice += THREADS) { own = join(own, summaries[pick * SLICES + slice], coldness); }
    return workgroup_join(own, coldness, thread);
}
