// y[head] = a · b within the head. One workgroup per row; eight neighbouring threads share a head.
override HEADS: u32;
override HEAD_SIZE: u32;

const PITCH = (HEADS * HEAD_SIZE + 3u) / 4u * 4u;

@group(0) @binding(1) var<storage> a: array<f32>;
@group(0) @binding(2) var<storage> b: array<f32>;
@group(0) @binding(5) var<storage, read_write> y: array<f32>; // [rows, HEADS padded to quads]

var<workgroup> sums: array<f32, 128>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    for (var first = 0u; first < HEADS; first += 16u) {
        let head = min(first + thread / 8u, HEADS - 1u);
        var sum = 0.0;
        for (var i = thread % 8u; i < HEAD_SIZE; i += 8u) { sum += a[row * PITCH + head * HEAD_SIZE + i] * b[row * PITCH + head * HEAD_SIZE + i]; }
        sums[thread] = sum;
        workgroupBarrier();
        if thread % 8u == 0u && first + thread / 8u < HEADS {
            for (var i = 1u; i < 8u; i++) { sum += sums[thread + i]; }
            y[row * ((HEADS + 3u) / 4u * 4u) + head] = sum;
        }
        workgroupBarrier();
    }
}
