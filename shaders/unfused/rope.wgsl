// RoPE on each head of a row. One workgroup per row.
#import attention/pairs: channels_of
#import attention/rope: rotate_pair
#import common/step: flat_group, row_count, row_of

override WIDTH: u32;
override HEAD_SIZE: u32;

const PAIRS = HEAD_SIZE / 2u;

@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(5) var<storage, read_write> y: array<f32>;

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    for (var i = thread; i < WIDTH / 2u; i += 128u) {
        let at = row * ((WIDTH + 3u) / 4u * 4u) + i / PAIRS * HEAD_SIZE + channels_of(i % PAIRS);
        let rotated = rotate_pair(vec2(x[at.x], x[at.y]), row_of(row).position, i % PAIRS);
        y[at.x] = rotated.x;
        y[at.y] = rotated.y;
    }
}
