// Takes one input's gradient out of every head's. Those of q and k are summed over the value heads that read them.
// A thread takes one channel of one row.
#import common/step: flat_group, row_count
#import recurrent/heads: GRADS_PITCH, GRADS_SIZE, GROUP, KEYS, KEY_HEADS, KEY_SIZE, TILED, VALUE_SIZE

override WIDTH: u32;
override START: u32; // the place among a head's gradients; 0 is that of qkv
override THREADS: u32;

const GROUPS = (WIDTH + THREADS - 1u) / THREADS;

@group(0) @binding(1) var<storage> grads: array<f32>;
@group(0) @binding(2) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group) / GROUPS;
    let channel = flat_group(group) % GROUPS * THREADS + thread;
    if row >= row_count() || channel >= WIDTH { return; }
    let at = row * GRADS_PITCH;
    var sum = 0.0;
    if START != 0u {
        sum = grads[at + channel * GRADS_SIZE + START];
    } else if channel >= 2u * KEYS {
        let value = channel - 2u * KEYS;
        sum = grads[at + value / VALUE_SIZE * GRADS_SIZE + 2u * KEY_SIZE + value % VALUE_SIZE];
    } else {
        let key_head = channel % KEYS / KEY_SIZE;
        for (var reader = 0u; reader < GROUP; reader++) {
            let head = select(key_head * GROUP + reader, reader * KEY_HEADS + key_head, TILED);
            sum += grads[at + head * GRADS_SIZE + channel / KEYS * KEY_SIZE + channel % KEY_SIZE];
        }
    }
    y[row * ((WIDTH + 3u) / 4u * 4u) + channel] = sum;
}
