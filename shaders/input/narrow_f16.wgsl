// Narrows the input of coop.wgsl to f16, each row scaled to sit high in f16's range. One workgroup per row.
override CHUNKS: u32;

const PEAK = 16384.0;

@group(0) @binding(3) var<storage, read_write> narrow: array<vec2u>; // [rows, 4 * CHUNKS]
@group(0) @binding(4) var<storage, read_write> scales: array<f32>;   // [rows]

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let row = flat_group(group);
    if row >= row_count() { return; }
    let moments = measure(row, thread);

    var peaks = vec4(1e-30);
    for (var quad = thread.index; quad < IN_QUADS; quad += THREADS) {
        peaks = max(peaks, abs(input_quad(row, 0u, quad, moments)));
    }
    let peak = bitcast<f32>(magnitude_bits(workgroup_max(peaks, thread)));

    for (var quad = thread.index; quad < 4u * CHUNKS; quad += THREADS) {
        let scaled = input_quad(row, 0u, quad, moments) * (PEAK / peak);
        narrow[row * 4u * CHUNKS + quad] = vec2(pack2x16float(scaled.xy), pack2x16float(scaled.zw));
    }
    if thread.index == 0u { scales[row] = peak / PEAK; }
}
