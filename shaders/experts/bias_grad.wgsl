// gradient[expert] += dy, over the expert's pairs. A workgroup takes SPAN channels of one expert, in RUNS runs of pairs.
#import common/step: flat_group
#import experts/group: group_size, open_group, pair_at
#import experts/lists: EXPERTS

override WIDTH: u32;
override SPAN: u32;

const RUNS = 256u / SPAN;
const SPANS = (WIDTH + SPAN - 1u) / SPAN;
const PITCH = (WIDTH + 3u) / 4u * 4u;

@group(0) @binding(1) var<storage> dy: array<f32>;                   // [pairs, PITCH]
@group(0) @binding(5) var<storage, read_write> gradient: array<f32>; // [EXPERTS, WIDTH]

var<workgroup> runs: array<f32, 256>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let expert = flat_group(group) / SPANS;
    if expert >= EXPERTS { return; }
    open_group(expert);
    let channel = flat_group(group) % SPANS * SPAN + thread % SPAN;
    var sum = 0.0;
    for (var row = thread / SPAN; row < group_size(); row += RUNS) { sum += dy[pair_at(row) * PITCH + min(channel, WIDTH - 1u)]; }
    runs[thread] = sum;
    workgroupBarrier();
    if thread >= SPAN || channel >= WIDTH { return; }
    for (var run = 1u; run < RUNS; run++) { sum += runs[run * SPAN + thread]; }
    gradient[expert * WIDTH + channel] += sum;
}
