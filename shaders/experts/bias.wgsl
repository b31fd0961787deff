// The biases of a stacked matrix. An expert's need not start at a whole quad.
#import common/quad: LANES
#import experts/stack: EXPERT_CHANNELS

override BIAS: bool;

@group(0) @binding(4) var<storage> bias: array<f32>; // of the whole matrix

fn bias_of(expert: u32, quad: u32) -> vec4f {
    if !BIAS { return vec4f(); }
    let at = expert * EXPERT_CHANNELS + min(4u * quad + LANES, vec4(EXPERT_CHANNELS - 1u));
    return vec4(bias[at.x], bias[at.y], bias[at.z], bias[at.w]);
}
