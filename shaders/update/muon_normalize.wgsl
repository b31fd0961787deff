// X = direction / ‖direction‖, padded with zeros. A thread per value of X.
#import common/reduce: THREADS, workgroup_sum
#import common/step: flat_group
#import common/subgroup_*: Thread
#import update/muon: COLS, LIFT, LONG, PITCH, ROWS, turned
#import update/progress: PARTIALS

override SHORT: u32;
override EPS: f32;

const_assert PARTIALS == THREADS;

@group(0) @binding(2) var<storage> gradient: array<f32>;      // [ROWS, PITCH]
@group(0) @binding(3) var<storage, read_write> x: array<f32>; // [SHORT, LONG]
@group(0) @binding(4) var<storage> squares: array<f32>;       // [PARTIALS]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let norm = sqrt(workgroup_sum(vec4(squares[thread.index]), thread).x);
    let i = flat_group(group) * THREADS + thread.index;
    if i >= SHORT * LONG { return; }
    let place = turned(vec2(i / LONG, i % LONG));
    var value = 0.0;
    if place.x < ROWS && place.y < COLS { value = gradient[place.x * PITCH + place.y]; }
    x[i] = value * (LIFT / max(norm, EPS));
}
