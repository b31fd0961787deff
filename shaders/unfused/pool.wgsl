// y = the mean of some rows of a pick's sequence: all up to its own, the first, or its own. One workgroup per pick.
#import common/step: flat_group, picked_row, row_count, row_of

override QUADS: u32;
override FROM_FIRST: bool;
override TO_LAST: bool;

@group(0) @binding(1) var<storage> x: array<vec4f>;             // [rows, QUADS]
@group(0) @binding(2) var<storage, read_write> y: array<vec4f>; // [picks, QUADS]

@compute @workgroup_size(128)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let pick = flat_group(group);
    if pick >= row_count() { return; }
    let own = picked_row(pick);
    let first = select(own, own - row_of(own).position, FROM_FIRST);
    let last = select(first, own, TO_LAST);
    for (var quad = thread; quad < QUADS; quad += 128u) {
        var sum = vec4f();
        for (var row = first; row <= last; row++) { sum += x[row * QUADS + quad]; }
        y[pick * QUADS + quad] = sum / f32(last + 1u - first);
    }
}
