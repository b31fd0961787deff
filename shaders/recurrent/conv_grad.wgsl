// The gradient for a convolution's x: the taps applied to the dsum of later rows. A thread takes one channel of one row.
#import common/step: row_count, span_index, span_of
#import recurrent/conv: CHANNELS, GATED, GROUP_CHANNELS, SUM_PITCH, TAPS, group_row, sum_from, tap, thread_channel, x, x_at

@group(0) @binding(3) var<storage> dy: array<f32>;            // [rows, SUM_PITCH]
@group(0) @binding(4) var<storage, read_write> y: array<f32>; // as x
@group(0) @binding(5) var<storage> dsum: array<f32>;          // [rows, SUM_PITCH]

@compute @workgroup_size(GROUP_CHANNELS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group_row(group);
    let channel = thread_channel(group, thread);
    if row >= row_count() || channel >= CHANNELS { return; }
    let span = span_of(span_index(row));
    var sum = 0.0;
    for (var back = 0u; back < min(TAPS, span.first + span.rows - row); back++) {
        sum += tap(back, channel) * dsum[(row + back) * SUM_PITCH + channel];
    }
    if GATED {
        y[x_at(row, 1u, channel)] = dy[row * SUM_PITCH + channel] * sum_from(span.first, row, channel);
        y[x_at(row, 2u, channel)] = sum * x[x_at(row, 0u, channel)];
        sum *= x[x_at(row, 2u, channel)];
    }
    y[x_at(row, 0u, channel)] = sum;
}
