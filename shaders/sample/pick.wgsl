// What the sampling kernels share. They run in the order processor, scan, histogram, sort, top, draw.
// Plain greedy needs only scan and draw.
#import common/reduce: THREADS, workgroup_max, workgroup_sum
#import common/step: LOWEST, PICK_WORDS, real_at, table
#import common/subgroup_*: Thread

override VOCAB: u32;
override NO_TOKEN: u32;

const VOCAB_QUADS = (VOCAB + 3u) / 4u;
const SLICES = (VOCAB_QUADS + THREADS - 1u) / THREADS;
const BUCKETS = 4u * THREADS;

struct Pick {
    row: u32,
    scored: u32,   // the token to take, or NO_TOKEN
    coldness: f32, // 1 / temperature; 0 when nothing is drawn
    top_k: u32,
    top_p: f32,    // 0 when off, as top_k and min_p are
    min_p: f32,
    penalty: f32,
    uniform: f32,
    ranked: bool,  // by probability; otherwise by id
    top: u32,      // how many of the likeliest tokens to report
    processor_at: u32, // in the table; 0 if the scores are the logits
}

// Of a set of logits. A score is a logit after the penalties, the bias and the mask.
struct Summary {
    max_logit: f32,   // the largest logit
    total: f32,  // Σ exp(logit − max_logit)
    best: f32,   // the largest score
    winner: f32, // the lowest id that has it
    worst: f32,  // the smallest score
    mass: f32,   // Σ exp((score − best) / temperature)
    broken: f32, // 1 if a logit is not finite
}

fn empty_summary() -> Summary { return Summary(LOWEST, 0.0, LOWEST, f32(VOCAB), -LOWEST, 0.0, 0.0); }

// How buckets.wgsl divides the ranking.
struct Bucketing {
    top: u32,   // the bits of the largest probability; 0 if tokens are ranked by id
    width: u32, // the keys in a bucket
}

// Of the candidates, which are the tokens that could be drawn.
struct Bucket { count: atomic<u32>, mass: atomic<u32> }
struct Ranking { bucketing: Bucketing, min_p_mass: atomic<u32> }

@group(0) @binding(1) var<storage> logits: array<vec4f>;                  // [picks, VOCAB_QUADS]
@group(0) @binding(3) var<storage, read_write> summaries: array<Summary>; // [picks, SLICES]
@group(0) @binding(4) var<storage, read_write> histograms: array<Bucket>; // [picks, BUCKETS]
@group(0) @binding(8) var<storage, read_write> rankings: array<Ranking>;  // [picks]

fn pick_of(pick: u32) -> Pick {
    let at = table.picks_at + pick * PICK_WORDS;
    return Pick(
        table.words[at], table.words[at + 1u], real_at(at + 2u), table.words[at + 3u], real_at(at + 4u),
        real_at(at + 5u), real_at(at + 6u), real_at(at + 7u), table.words[at + 8u] != 0u,
        table.words[at + 9u], table.words[at + 10u],
    );
}

fn join(a: Summary, b: Summary, coldness: f32) -> Summary {
    let max_logit = max(a.max_logit, b.max_logit);
    let best = max(a.best, b.best);
    let sums = rebased(a, max_logit, best, coldness) + rebased(b, max_logit, best, coldness);
    return Summary(max_logit, sums.x, best, min(claim(a, best), claim(b, best)), min(a.worst, b.worst), sums.y, max(a.broken, b.broken));
}

// The same over all threads' summaries.
fn workgroup_join(own: Summary, coldness: f32, thread: Thread) -> Summary {
    let most = workgroup_max(vec4(own.max_logit, own.best, own.broken, -own.worst), thread);
    let sums = workgroup_sum(rebased(own, most.x, most.y, coldness).xyxy, thread);
    let winner = -workgroup_max(vec4(-claim(own, most.y)), thread).x;
    return Summary(most.x, sums.x, most.y, winner, -most.w, sums.y, most.z);
}

fn rebased(summary: Summary, max_logit: f32, best: f32, coldness: f32) -> vec2f {
    return vec2(summary.total * exp(summary.max_logit - max_logit), summary.mass * exp((summary.best - best) * coldness));
}

fn claim(summary: Summary, best: f32) -> f32 {
    return select(f32(VOCAB), summary.winner, summary.best == best);
}

fn summary_of_row(pick: u32, coldness: f32, thread: Thread) -> Summary {
    var own = empty_summary();
    for (var slice = thread.index; slice < SLICES; slice += THREADS) { own = join(own, summaries[pick * SLICES + slice], coldness); }
    return workgroup_join(own, coldness, thread);
}
