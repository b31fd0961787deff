// gradient += the sum of the input's rows. A workgroup takes four quads, in 64 runs of rows.
#import common/step: flat_group, row_count
#import input/rows: IN_QUADS, raw_input

@group(0) @binding(5) var<storage, read_write> gradient: array<vec4f>; // [IN_QUADS]

var<workgroup> runs: array<vec4f, 256>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let quad = flat_group(group) * 4u + thread % 4u;
    var sum = vec4f();
    for (var row = thread / 4u; row < row_count(); row += 64u) { sum += raw_input(row, quad); }
    runs[thread] = sum;
    workgroupBarrier();
    if thread >= 4u || quad >= IN_QUADS { return; }
    for (var run = 1u; run < 64u; run++) { sum += runs[4u * run + thread]; }
    gradient[quad] += sum;
}
