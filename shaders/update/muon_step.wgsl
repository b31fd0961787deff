// w ← w − lr * (SCALE * X + decay * w), and the gradient starts again from zero. A thread per weight.
override SCALE: f32;

@group(0) @binding(2) var<storage, read_write> gradient: array<f32>; // [ROWS, PITCH]
@group(0) @binding(3) var<storage, read_write> weights: array<f32>;  // [ROWS, PITCH]
@group(0) @binding(4) var<storage> x: array<f32>;                    // [short side, LONG]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let i = flat_group(group) * THREADS + thread;
    if i >= ROWS * COLS || progress.halted != 0u { return; }
    let at = i / COLS * PITCH + i % COLS;
    let source = turned(vec2(i / COLS, i % COLS));
    gradient[at] = 0.0;
    weights[at] -= settings().lr * (SCALE / LIFT * x[source.x * LONG + source.y] + settings().decay * weights[at]);
}
