// Streams `source` once. A turn is one quad.
@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    var sum = vec4f();
    /* unroll */ for (var turn = 0u; turn < ITERATIONS; turn++) { sum += source[(group.x * ITERATIONS + turn) * THREADS + thread]; }
    keep(sum);
}
