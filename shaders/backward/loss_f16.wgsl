// The gradient is stored for the matrix units at once, since none of its values is larger than the row's weight.
#import input/halves: PREPARED_QUADS, store_halves, store_scale

const GRADIENT_QUADS = PREPARED_QUADS;

fn gradient_factor(row: u32, weight: f32, thread: u32) -> f32 { return weight * store_scale(row, bitcast<u32>(weight), thread); }
fn store_gradient(row: u32, quad: u32, gradient: vec4f) { store_halves(row, quad, gradient); }
