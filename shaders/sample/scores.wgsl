// The scores that a token is chosen by: the logits, unless processor.wgsl has changed them.
#import sample/pick: Pick, VOCAB_QUADS, logits

@group(0) @binding(2) var<storage, read_write> scores: array<vec4f>; // [picks, VOCAB_QUADS]

fn scores_of(pick: u32, quad: u32, rule: Pick) -> vec4f {
    if rule.processor_at == 0u { return logits[pick * VOCAB_QUADS + quad]; }
    return scores[pick * VOCAB_QUADS + quad];
}
