// The vectors of a prologue, each padded to 16 quads: a norm's gain and bias, then those of from_residual.wgsl.

@group(0) @binding(2) var<storage> affine: array<vec4f>;
