// What the kernels that find a device's limits share. Each thread runs ITERATIONS iterations.
override ITERATIONS: u32;
override THREADS: u32;

@group(0) @binding(0) var<storage> source: array<vec4f>;
@group(0) @binding(1) var<storage, read_write> sink: array<vec4f>;

// It never stores, but a compiler cannot know that and must do the work.
fn keep(result: vec4f) {
    if any(result == vec4(-123.0)) { sink[0] = result; }
}
