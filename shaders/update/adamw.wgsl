// m ← β₁m + (1−β₁)g,  v ← β₂v + (1−β₂)g²,  w ← w − lr * (m̂ / (√v̂ + ε) + decay * w), over one arena.
#import common/reduce: THREADS
#import common/step: flat_group
#import update/progress: progress, settings
#import update/weights: store_weights, weights

override DECAYS: bool;
override ITERATIONS: u32; // Each thread updates this many quads, which spreads the cost of loading the settings.

@group(0) @binding(2) var<storage, read_write> gradient: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> mean: array<vec4f>;
@group(0) @binding(5) var<storage, read_write> variance: array<vec4f>;

// Every thread reading one writable word would halve the kernel's speed.
var<workgroup> shared_progress: vec4f;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if thread == 0u { shared_progress = vec2(progress.clipping, f32(progress.halted)).xyxy; }
    let s = settings();
    workgroupBarrier();
    let clipping = shared_progress.x;
    let halted = shared_progress.y != 0.0;

    let first = flat_group(group) * ITERATIONS * THREADS;
    for (var i = first + thread; i < min(first + ITERATIONS * THREADS, arrayLength(&weights)); i += THREADS) {
        // All loads come before any store, so that they are in flight together.
        let g = gradient[i] * clipping;
        let m = s.beta1 * mean[i] + (1.0 - s.beta1) * g;
        let v = s.beta2 * variance[i] + (1.0 - s.beta2) * g * g;
        let w = weights[i];
        gradient[i] = vec4f();
        if !halted {
            mean[i] = m;
            variance[i] = v;
            store_weights(i, w - s.lr * (m * s.mean_correction / (sqrt(v * s.variance_correction) + s.eps) + select(0.0, s.decay, DECAYS) * w));
        }
    }
}
