// With g = dy * gain: dx = (g − n * mean(g * n) − mean(g)) / deviation. RMS norm has no last term.
// One workgroup per row. Needs normed.wgsl.
override CENTRE: bool;

@group(0) @binding(2) var<storage> affine: array<vec4f>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    var sums = vec2f();
    for (var quad = thread.index; quad < IN_QUADS; quad += THREADS) {
        let g = raw_input(start_of(row), quad) * affine[quad];
        sums += vec2(dot(g, normed(row, quad)), dot(g, vec4(f32(CENTRE))));
    }
    let means = workgroup_sum(sums.xyxy, thread) / f32(WIDTH);
    for (var quad = thread.index; quad < IN_QUADS; quad += THREADS) {
        let g = raw_input(start_of(row), quad) * affine[quad];
        emit(row, quad, (g - normed(row, quad) * means.x - means.y) * moments[row].y);
    }
}
