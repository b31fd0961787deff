// w ← w − lr * (SCALE * X + decay * w), and the gradient starts again from zero. A thread per quad.
#import common/reduce: THREADS
#import common/step: flat_group
#import update/muon: COLS, LIFT, LONG, PITCH, ROWS, turned
#import update/progress: progress, settings
#import update/weights: store_weights, weights

override SCALE: f32;

@group(0) @binding(2) var<storage, read_write> gradient: array<vec4f>; // [ROWS, PITCH / 4]
@group(0) @binding(4) var<storage> x: array<f32>;                      // [short side, LONG]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let quad = flat_group(group) * THREADS + thread;
    if quad >= ROWS * PITCH / 4u || progress.halted != 0u { return; }
    var direction = vec4f();
    /* unroll */ for (var i = 0u; i < 4u; i++) {
        let col = 4u * quad % PITCH + i;
        let place = turned(vec2(4u * quad / PITCH, col));
        if col < COLS { direction[i] = x[place.x * LONG + place.y]; }
    }
    gradient[quad] = vec4f();
    store_weights(quad, weights[quad] - settings().lr * (SCALE / LIFT * direction + settings().decay * weights[quad]));
}
