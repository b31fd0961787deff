// Where a matmul by all of a token's experts ends: adds their weighted biases, and hands the token's quad to emit.
#import experts/bias: BIAS, bias_of
#import experts/choice: USED, expert_of
#import experts/mix: pair_weight
#import experts/stack: EXPERT_CHANNELS
#import output/*: emit

fn epilogue(token: u32, quad: u32, sum: vec4f) {
    if 4u * quad >= EXPERT_CHANNELS { return; }
    var value = sum;
    if BIAS {
        for (var pair = token * USED; pair < (token + 1u) * USED; pair++) { value += pair_weight(pair) * bias_of(expert_of(pair), quad); }
    }
    emit(token, quad, value);
}
