// A token's gates for one head, and the factors that norm its q and k.
#import recurrent/heads: GATE_PITCH, KEY_SIZE

override EPS: f32;
override VECTOR_PITCH: u32;

@group(0) @binding(2) var<storage> b: array<f32>;       // [rows, GATE_PITCH]
@group(0) @binding(3) var<storage> a: array<f32>;       // [rows, GATE_PITCH]
@group(0) @binding(4) var<storage> vectors: array<f32>; // a_log and dt_bias, VECTOR_PITCH apart

// beta, alpha, ln(alpha), and the derivative of ln(alpha) by a.
fn gates_of(row: u32, head: u32) -> vec4f {
    let rate = -exp(vectors[head]);
    let biased = a[row * GATE_PITCH + head] + vectors[VECTOR_PITCH + head];
    let sigmoids = 1.0 / (1.0 + exp(min(-vec2(b[row * GATE_PITCH + head], biased), vec2(80.0))));
    let log_decay = rate * softplus(biased);
    return vec4(sigmoids.x, exp(log_decay), log_decay, rate * sigmoids.y);
}

// ln(1 + z) is 2 atanh(z / (2 + z)). A shader's own log is too coarse near 1, where heads with a long memory are.
fn softplus(x: f32) -> f32 {
    let z = exp(-abs(x));
    let s = z / (2.0 + z);
    var series = 0.0;
    /* unroll */ for (var term = 0u; term < 7u; term++) { series = series * s * s + 2.0 / f32(13u - 2u * term); }
    return max(x, 0.0) + s * series;
}

// From the sums of the squares of q and of k.
fn scales_of(squares: vec2f) -> vec2f {
    return inverseSqrt((squares + EPS) * vec2(f32(KEY_SIZE), 1.0));
}
