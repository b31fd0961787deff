// The gradient takes the place of the logits.
#import backward/loss: VOCAB_QUADS, logits

const GRADIENT_QUADS = VOCAB_QUADS;

fn gradient_factor(row: u32, weight: f32, thread: u32) -> f32 { return weight; }
fn store_gradient(row: u32, quad: u32, gradient: vec4f) { logits[row * VOCAB_QUADS + quad] = gradient; }
