// (u, v) → (u cos − v sin, u sin + v cos) for each pair of each head. One workgroup per row.
#import common/step: flat_group, row_count, row_of

override WIDTH: u32;
override HEAD_SIZE: u32;
override HALF_SPLIT: bool;

const PAIRS = HEAD_SIZE / 2u;

@group(0) @binding(1) var<storage> x: array<f32>;
@group(0) @binding(5) var<storage, read_write> y: array<f32>;
@group(0) @binding(7) var<storage> rope_table: array<vec2f>; // [positions, PAIRS padded to even]: cos, sin

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    for (var i = thread; i < WIDTH / 2u; i += 128u) {
        let pair = i % PAIRS;
        let head = row * ((WIDTH + 3u) / 4u * 4u) + i / PAIRS * HEAD_SIZE;
        let at = head + select(vec2(2u * pair, 2u * pair + 1u), vec2(pair, pair + PAIRS), HALF_SPLIT);
        let turn = rope_table[row_of(row).position * (PAIRS + PAIRS % 2u) + pair];
        y[at.x] = x[at.x] * turn.x - x[at.y] * turn.y;
        y[at.y] = x[at.x] * turn.y + x[at.y] * turn.x;
    }
}
