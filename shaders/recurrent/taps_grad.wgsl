// gradient[c, j] += the sum over the rows of dsum times the input that tap j read.
// A workgroup takes one tap of 16 channels, in 16 runs of rows.
#import common/step: flat_group, row_count, row_of
#import recurrent/conv: CHANNELS, SUM_PITCH, TAPS, input

@group(0) @binding(3) var<storage> dsum: array<f32>;                 // [rows, SUM_PITCH]
@group(0) @binding(4) var<storage, read_write> gradient: array<f32>; // [CHANNELS, TAPS]

var<workgroup> runs: array<f32, 256>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let back = flat_group(group) % TAPS;
    let channel = flat_group(group) / TAPS * 16u + thread % 16u;
    var sum = 0.0;
    for (var row = thread / 16u; row < row_count() && channel < CHANNELS; row += 16u) {
        if back <= row_of(row).position { sum += dsum[row * SUM_PITCH + channel] * input(row - back, channel); }
    }
    runs[thread] = sum;
    workgroupBarrier();
    if thread >= 16u || channel >= CHANNELS { return; }
    for (var run = 1u; run < 16u; run++) { sum += runs[16u * run + thread]; }
    gradient[(channel + 1u) * TAPS - 1u - back] += sum;
}
