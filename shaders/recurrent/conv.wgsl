// What a causal convolution and its gradients share: its inputs and its taps, one channel at a time.
#import common/step: flat_group

override CHANNELS: u32;
override TAPS: u32;
override GATED: bool; // x is b, c and u side by side, and the input is b * u
override GROUP_CHANNELS: u32; // those that a workgroup takes

const X_PITCH = (select(1u, 3u, GATED) * CHANNELS + 3u) / 4u * 4u;
const SUM_PITCH = (CHANNELS + 3u) / 4u * 4u;
const ROW_GROUPS = (CHANNELS + GROUP_CHANNELS - 1u) / GROUP_CHANNELS; // the workgroups on a row

@group(0) @binding(1) var<storage> x: array<f32>;      // [rows, X_PITCH]
@group(0) @binding(2) var<storage> weight: array<f32>; // [CHANNELS, TAPS]

fn group_row(group: vec3u) -> u32 { return flat_group(group) / ROW_GROUPS; }
fn thread_channel(group: vec3u, thread: u32) -> u32 { return flat_group(group) % ROW_GROUPS * GROUP_CHANNELS + thread; }

// Parts 0 to 2 are b, c and u.
fn x_at(row: u32, part: u32, channel: u32) -> u32 { return row * X_PITCH + part * CHANNELS + channel; }

fn input(row: u32, channel: u32) -> f32 {
    if GATED { return x[x_at(row, 0u, channel)] * x[x_at(row, 2u, channel)]; }
    return x[x_at(row, 0u, channel)];
}

// The weight of the input that is `back` rows before the result.
fn tap(back: u32, channel: u32) -> f32 { return weight[(channel + 1u) * TAPS - 1u - back]; }

// The sum over the rows from `first` on.
fn sum_from(first: u32, row: u32, channel: u32) -> f32 {
    var sum = 0.0;
    for (var back = 0u; back < TAPS; back++) {
        if first + back <= row { sum += tap(back, channel) * input(row - back, channel); }
    }
    return sum;
}
