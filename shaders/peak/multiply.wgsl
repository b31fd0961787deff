// Multiply-adds in registers. An iteration is 64 of them, in 16 chains that do not wait for each other.
#import peak/common: ITERATIONS, THREADS, keep, source

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32) {
    let term = source[thread];
    var chains = array(source[thread + 1u], source[thread + 2u], source[thread + 3u], source[thread + 4u]);
    for (var iteration = 0u; iteration < ITERATIONS; iteration++) {
        /* unroll */ for (var i = 0u; i < 16u; i++) { chains[i % 4u] = fma(chains[i % 4u], chains[i % 4u], term); }
    }
    keep(chains[0] + chains[1] + chains[2] + chains[3]);
}
