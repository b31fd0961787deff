// The experts that choose.wgsl has chosen. A token and one of its experts are a pair, and token t has pairs t * USED on.
override USED: u32;

@group(0) @binding(20) var<storage> choice: array<vec4f>; // [pairs]: the expert, and its probability

fn expert_of(pair: u32) -> u32 { return u32(choice[pair].x); }
fn probability_of(pair: u32) -> f32 { return choice[pair].y; }
