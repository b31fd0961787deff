// The scores of coop_products.wgsl, in the form of matmul/coop_quads.wgsl.
#import attention/*: scores

alias ScoreSlot = vec4f;

fn get_scores(quad: u32) -> vec4f { return scores[quad]; }
fn put_scores(quad: u32, value: vec4f) { scores[quad] = value; }
