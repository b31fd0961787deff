// m ← β₁m + (1−β₁)g, and Nesterov's direction β₁m + (1−β₁)g takes g's place. Its squares are summed in PARTIALS parts.
#import common/reduce: THREADS, workgroup_sum
#import common/subgroup_*: Thread
#import update/progress: PARTIALS, progress, settings

@group(0) @binding(2) var<storage, read_write> gradient: array<vec4f>;
@group(0) @binding(3) var<storage, read_write> mean: array<vec4f>;
@group(0) @binding(4) var<storage, read_write> squares: array<f32>; // [PARTIALS]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let beta = settings().beta1;
    let halted = progress.halted != 0u;
    let clipping = progress.clipping;
    var sum = vec4f();
    for (var i = group.x * THREADS + thread.index; i < arrayLength(&gradient); i += PARTIALS * THREADS) {
        var direction = vec4f();
        if !halted {
            let fresh = (1.0 - beta) * gradient[i] * clipping;
            mean[i] = beta * mean[i] + fresh;
            direction = beta * mean[i] + fresh;
        }
        gradient[i] = direction;
        sum += direction * direction;
    }
    sum = workgroup_sum(sum, thread);
    if thread.index == 0u { squares[group.x] = dot(sum, vec4(1.0)); }
}
