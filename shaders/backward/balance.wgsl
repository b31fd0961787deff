// A weight's gradient sums over rows, so their scales cannot wait for the result. The largest product of a row's two
// scales does wait; each row is multiplied by its share of that, which is at most 1. One workgroup.
@group(0) @binding(1) var<storage> left_scales: array<f32>;
@group(0) @binding(2) var<storage> right_scales: array<f32>;
@group(0) @binding(4) var<storage, read_write> factors: array<f32>; // the largest product, then each row's share

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    var largest = 1e-37;
    for (var row = thread.index; row < row_count(); row += THREADS) { largest = max(largest, left_scales[row] * right_scales[row]); }
    largest = workgroup_max(vec4(largest), thread).x;
    for (var row = thread.index; row < row_count(); row += THREADS) { factors[1u + row] = left_scales[row] * right_scales[row] / largest; }
    if thread.index == 0u { factors[0] = largest; }
}
