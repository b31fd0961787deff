// Sums the squares of one arena's gradients, in PARTIALS parts.
#import common/reduce: THREADS, workgroup_sum
#import common/subgroup_*: Thread
#import update/progress: PARTIALS, progress

override ARENA: u32;

@group(0) @binding(2) var<storage> gradient: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    var sum = vec4f();
    for (var i = group.x * THREADS + thread.index; i < arrayLength(&gradient); i += PARTIALS * THREADS) { sum += gradient[i] * gradient[i]; }
    sum = workgroup_sum(sum, thread);
    if thread.index == 0u { progress.squares[ARENA * PARTIALS + group.x] = dot(sum, vec4(1.0)); }
}
