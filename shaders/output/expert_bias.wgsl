// Where a forward matmul by expert ends: adds the expert's bias, and hands the pair's quad to emit.
#import experts/bias: bias_of
#import experts/stack: EXPERT_CHANNELS, current_expert
#import output/*: emit

fn epilogue(pair: u32, quad: u32, sum: vec4f) {
    if 4u * quad < EXPERT_CHANNELS { emit(pair, quad, sum + bias_of(current_expert, quad)); }
}
