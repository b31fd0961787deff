const LOAD_QUADS = 2u;

struct Load { low: vec4f, high: vec4f }

@group(0) @binding(3) var<storage> weights: array<Load>;

fn load(index: u32) -> Load { return weights[index]; }
fn widen(load: Load, quad: u32) -> vec4f { return select(load.low, load.high, quad == 1u); }
fn scaling(load: Load, quad: u32) -> vec2f { return vec2(1.0, 0.0); }
