// Adds up the rows' losses for the host. One workgroup, and a pass's last dispatch.
#import common/reduce: THREADS, workgroup_sum
#import common/step: row_count, table
#import common/subgroup_*: Thread
#import update/progress: progress

struct Outcome {
    serial: u32, // proof that the pass ran to its end
    loss: f32,
    norm: f32,
}

@group(0) @binding(2) var<storage> losses: array<f32>;
@group(0) @binding(3) var<storage, read_write> outcome: Outcome;

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    var sum = 0.0;
    for (var row = thread.index; row < row_count(); row += THREADS) { sum += losses[row]; }
    sum = workgroup_sum(vec4(sum), thread).x;
    if thread.index == 0u { outcome = Outcome(table.serial, sum, progress.norm); }
}
