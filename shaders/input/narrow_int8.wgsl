// Rounds the input of tiled_int8.wgsl once, for all the tiles that read it. One workgroup per row.
override CHUNKS: u32;

@group(0) @binding(3) var<storage, read_write> narrow: array<Digits>; // [rows, CHUNKS]
@group(0) @binding(4) var<storage, read_write> scales: array<f32>;   // [rows, CHUNKS]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    let moments = measure(row, thread);
    for (var chunk = thread.index; chunk < CHUNKS; chunk += THREADS) {
        let rounded = round_chunk(input_chunk(row, 0u, chunk, moments));
        narrow[row * CHUNKS + chunk] = rounded.digits;
        scales[row * CHUNKS + chunk] = rounded.scale;
    }
}
