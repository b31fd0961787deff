// Streams `source` once. An iteration is one quad.
#import peak/common: ITERATIONS, THREADS, keep, source

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    var sum = vec4f();
    /* unroll */ for (var iteration = 0u; iteration < ITERATIONS; iteration++) { sum += source[(group.x * ITERATIONS + iteration) * THREADS + thread]; }
    keep(sum);
}
