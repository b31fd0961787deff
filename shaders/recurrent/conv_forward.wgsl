// y = activate(conv(x)), or c * conv(b * u). A thread takes one channel of one row.
// The thread of a span's first row takes all the rows that read the state, and then it can replace the state.
#import common/activation: Activation, activate
#import common/step: TRAINING, row_count, span_index, span_of
#import recurrent/conv: CHANNELS, GATED, GROUP_CHANNELS, SUM_PITCH, TAPS, group_row, input, sum_from, tap, thread_channel, x, x_at

override ACTIVATION: Activation;

const KEPT = TAPS - 1u;

@group(0) @binding(3) var<storage, read_write> states: array<f32>; // [slots, KEPT, SUM_PITCH], oldest first
@group(0) @binding(4) var<storage, read_write> y: array<f32>;      // [rows, SUM_PITCH]

fn store(row: u32, channel: u32, sum: f32) {
    var result = activate(vec4(sum), ACTIVATION).x;
    if GATED { result *= x[x_at(row, 1u, channel)]; }
    y[row * SUM_PITCH + channel] = result;
}

@compute @workgroup_size(GROUP_CHANNELS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = group_row(group);
    let channel = thread_channel(group, thread);
    if row >= row_count() || channel >= CHANNELS { return; }
    let span = span_of(span_index(row));
    if TRAINING || row >= span.first + KEPT {
        store(row, channel, sum_from(span.first, row, channel));
    } else if row == span.first {
        // The latest inputs, oldest first. All of them are loaded before any is stored, so that the loads overlap.
        var window: array<f32, KEPT>;
        if span.position > 0u {
            /* unroll */ for (var at = 0u; at < KEPT; at++) { window[at] = states[(span.from_state * KEPT + at) * SUM_PITCH + channel]; }
        }
        for (var token = row; token < row + min(KEPT, span.rows); token++) {
            let latest = input(token, channel);
            var sum = tap(0u, channel) * latest;
            /* unroll */ for (var at = 0u; at < KEPT; at++) { sum += tap(KEPT - at, channel) * window[at]; }
            /* unroll */ for (var at = 0u; at < KEPT - 1u; at++) { window[at] = window[at + 1u]; }
            window[KEPT - 1u] = latest;
            store(token, channel, sum);
        }
        if span.rows > KEPT {
            /* unroll */ for (var at = 0u; at < KEPT; at++) { window[at] = input(row + span.rows - KEPT + at, channel); }
        }
        /* unroll */ for (var at = 0u; at < KEPT; at++) { states[(span.to_state * KEPT + at) * SUM_PITCH + channel] = window[at]; }
    }
}
