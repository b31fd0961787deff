// Matrix multiply-adds in registers. An iteration is four of them in each of SUBGROUPS subgroups, which do not wait for each other.
#import matmul/coop_*: Inputs, SIDE, Sums, Weights
#import peak/common: ITERATIONS, THREADS, keep, source

enable f16;
enable wgpu_cooperative_matrix;

override SUBGROUPS: u32;

const MATRIX = SIDE * SIDE;

var<workgroup> operands: array<f16, 5u * MATRIX>;
var<workgroup> results: array<f32, SUBGROUPS * MATRIX>;

@compute @workgroup_size(THREADS)
fn main(@builtin(local_invocation_index) thread: u32, @builtin(subgroup_id) subgroup: u32) {
    for (var i = thread; i < 5u * MATRIX; i += THREADS) { operands[i] = f16(source[i].x); }
    workgroupBarrier();
    let right = coopLoad<Weights>(&operands[4u * MATRIX], SIDE);
    var lefts: array<Inputs, 4>;
    var sums: array<Sums, 4>;
    /* unroll */ for (var i = 0u; i < 4u; i++) { lefts[i] = coopLoadT<Inputs>(&operands[i * MATRIX], SIDE); }
    for (var iteration = 0u; iteration < ITERATIONS; iteration++) {
        /* unroll */ for (var i = 0u; i < 4u; i++) { sums[i] = coopMultiplyAdd(lefts[i], right, sums[i]); }
    }
    /* unroll */ for (var i = 0u; i < 4u; i++) {
        let sum = sums[i];
        let at = subgroup % SUBGROUPS * MATRIX;
        let stride = SIDE;
        coopStoreT(sum, &results[at], stride);
        workgroupBarrier();
        keep(vec4(results[thread % (SUBGROUPS * MATRIX)]));
        workgroupBarrier();
    }
}
