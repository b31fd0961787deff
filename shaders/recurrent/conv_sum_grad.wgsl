// The gradient for a convolution's sums: dy times the activation's slope, or times c. A thread takes one channel of one row.
#import common/activation: Activation, activation_slope
#import common/step: row_count, span_index, span_of
#import recurrent/conv: CHANNELS, GATED, GROUP_CHANNELS, SUM_PITCH, group_row, sum_from, thread_channel, x, x_at

override ACTIVATION: Activation;

@group(0) @binding(3) var<storage> dy: array<f32>;            // [rows, SUM_PITCH]
@group(0) @binding(4) var<storage, read_write> y: array<f32>; // [rows, SUM_PITCH]

@compute @workgroup_size(GROUP_CHANNELS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group_row(group);
    let channel = thread_channel(group, thread);
    if row >= row_count() || channel >= CHANNELS { return; }
    let at = row * SUM_PITCH + channel;
    if GATED {
        y[at] = dy[at] * x[x_at(row, 1u, channel)];
    } else {
        y[at] = dy[at] * activation_slope(vec4(sum_from(span_of(span_index(row)).first, row, channel)), ACTIVATION).x;
    }
}
