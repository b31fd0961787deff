// A pair's weight in its token's sum: its probability times its expert's scale.
#import experts/choice: expert_of, probability_of

override SCALED: bool;

@group(0) @binding(21) var<storage> expert_scales: array<f32>;

fn expert_scale(pair: u32) -> f32 {
    if SCALED { return expert_scales[expert_of(pair)]; }
    return 1.0;
}

fn pair_weight(pair: u32) -> f32 { return probability_of(pair) * expert_scale(pair); }
