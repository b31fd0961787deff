// m ← β₁m + (1−β₁)g,  v ← β₂v + (1−β₂)g²,  w ← w − lr * (m̂ / (√v̂ + ε) + decay * w). A thread per quad of an arena.
override DECAYS: bool;

@group(0) @binding(2) var<storage, read_write> gradient: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> weights: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> mean: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> variance: array<vec4f>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = flat_group(group) * 256u + thread;
    if i >= arrayLength(&weights) { return; }
    let g = gradient[i] * progress.clipping;
    gradient[i] = vec4f();
    if progress.halted != 0u { return; }

    let s = settings();
    let m = s.beta1 * mean[i] + (1.0 - s.beta1) * g;
    let v = s.beta2 * variance[i] + (1.0 - s.beta2) * g * g;
    mean[i] = m;
    variance[i] = v;
    weights[i] -= s.lr * (m * s.mean_correction / (sqrt(v * s.variance_correction) + s.eps) + select(0.0, s.decay, DECAYS) * weights[i]);
}
