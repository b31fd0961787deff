// The scores of coop_products.wgsl, in the form of matmul/coop_scalars.wgsl.
#import attention/*: scores

alias ScoreSlot = f32;

fn get_scores(quad: u32) -> vec4f {
    return vec4(scores[4u * quad], scores[4u * quad + 1u], scores[4u * quad + 2u], scores[4u * quad + 3u]);
}

fn put_scores(quad: u32, value: vec4f) {
    /* unroll */ for (var i = 0u; i < 4u; i++) { scores[4u * quad + i] = value[i]; }
}
