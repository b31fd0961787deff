// gradient[entry] += dy, over the rows that read the entry. The first such row's workgroup adds them all, in order,
// so the sum needs no atomics and has the same bits on every run.
#import backward/links: FIRST_OF_KIND, NO_ROW, link_of
#import common/step: flat_group, row_count, row_of
#import input/rows: IN_QUADS, raw_input

override BY_POSITION: bool;
override CHANNELS: u32;
override CHUNKS: u32;
override FIRST_CHANNEL: u32;

@group(0) @binding(5) var<storage, read_write> gradient: array<vec4f>; // [CHANNELS, 4 * CHUNKS]

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = flat_group(group);
    if first >= row_count() { return; }
    let entry = select(row_of(first).token, row_of(first).position, BY_POSITION);
    if link_of(first, u32(BY_POSITION)) < FIRST_OF_KIND || entry < FIRST_CHANNEL || entry >= FIRST_CHANNEL + CHANNELS { return; }

    for (var quad = thread; quad < IN_QUADS; quad += 128u) {
        var sum = vec4f();
        for (var row = first; row != NO_ROW; row = link_of(row, u32(BY_POSITION)) & NO_ROW) { sum += raw_input(row, quad); }
        gradient[(entry - FIRST_CHANNEL) * 4u * CHUNKS + quad] += sum;
    }
}
