// scores = mask(repeat_penalty(logits) − presence − frequency × count + bias), as graph::LogitsProcessor describes.
// One workgroup per pick and slice, a thread per quad.
#import common/history: history
#import common/quad: LANES
#import common/reduce: THREADS
#import common/step: LOWEST, flat_group, real_at, row_of, slot_of, table
#import common/subgroup_*: Thread
#import sample/pick: SLICES, VOCAB_QUADS, logits, pick_of
#import sample/scores: scores

override PROCESSOR_WORDS: u32;

const SLICE = 4u * THREADS;
const IN_PROMPT = 0x80000000u;

struct LogitsProcessor {
    generated: u32, // the first position that is counted
    presence: f32,
    frequency: f32,
    biases: u32,    // pairs of an id and a number follow, and then the mask
    masked: bool,
}

var<workgroup> counts: array<atomic<u32>, SLICE>;
var<workgroup> biases: array<f32, SLICE>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let pick = flat_group(group) / SLICES;
    if pick >= table.picks { return; }
    let rule = pick_of(pick);
    let at = rule.processor_at;
    if at == 0u { return; }
    let processor = LogitsProcessor(table.words[at], real_at(at + 1u), real_at(at + 2u), table.words[at + 3u], table.words[at + 4u] != 0u);
    let biases_at = at + PROCESSOR_WORDS;
    let first = flat_group(group) % SLICES * SLICE;
    let own = 4u * thread.index + LANES;
    /* unroll */ for (var i = 0u; i < 4u; i++) {
        atomicStore(&counts[own[i]], 0u);
        biases[own[i]] = 0.0;
    }
    workgroupBarrier();

    // An id below the slice wraps around to a slot past its end.
    let place = row_of(rule.row);
    let start = select(0u, min(processor.generated, place.position + 1u), rule.penalty == 1.0);
    for (var position = start + thread.index; position <= place.position; position += THREADS) {
        let slot = history[slot_of(place, position)].fed - first;
        if slot >= SLICE { continue; }
        if position < processor.generated { atomicOr(&counts[slot], IN_PROMPT); } else { atomicAdd(&counts[slot], 1u); }
    }
    for (var i = thread.index; i < processor.biases; i += THREADS) {
        let slot = table.words[biases_at + 2u * i] - first;
        if slot < SLICE { biases[slot] = real_at(biases_at + 2u * i + 1u); }
    }
    workgroupBarrier();

    let quad = first / 4u + thread.index;
    if quad >= VOCAB_QUADS { return; }
    var allowed = 0xfu;
    if processor.masked { allowed = table.words[biases_at + 2u * processor.biases + quad / 8u] >> (quad % 8u * 4u); }
    var score = logits[pick * VOCAB_QUADS + quad];
    /* unroll */ for (var i = 0u; i < 4u; i++) {
        let seen = atomicLoad(&counts[own[i]]);
        let count = seen & ~IN_PROMPT;
        if seen != 0u { score[i] = select(score[i] * rule.penalty, score[i] / rule.penalty, score[i] > 0.0); }
        if count != 0u { score[i] -= processor.presence + processor.frequency * f32(count); }
        score[i] = select(LOWEST, score[i] + biases[own[i]], ((allowed >> i) & 1u) != 0u);
    }
    scores[pick * VOCAB_QUADS + quad] = score;
}
