// Y = X Wᵀ on packed int8 dot products. 16×16 threads each keep TALL rows of WIDE quads in registers.
const TALL = TILE / 16u;
const WIDE = TILE / 64u;
const DEPTH = 256u / TILE; // chunks in one slice: each thread loads one of x and one of the weights

@group(0) @binding(1) var<storage> narrow: array<Digits>; // [rows, CHUNKS]
@group(0) @binding(2) var<storage> scales: array<f32>;   // [rows, CHUNKS]

var<workgroup> digits_x: array<Digits, 256>; // [chunk, row]
var<workgroup> scales_x: array<vec2f, 256>; // the scale, and the chunk's sum
var<workgroup> bytes_w: array<vec4u, 256>; // [chunk, spread(channel)]
var<workgroup> scales_w: array<vec2f, 256>;

// Where channel c goes in a tile, so that threads with neighbouring quads read neighbouring words.
fn spread(c: u32) -> u32 {
    return c % 4u * (TILE / 4u) + c / 4u;
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if flat_group(group) >= group_count() { return; }
    let corner = corner_of(group);
    let stretch = stretch_of(group, DEPTH);
    let down = thread / 16u;
    let across = thread % 16u;
    let line = thread / DEPTH;
    let depth = thread % DEPTH;
    let start = min(corner.row + line, row_count() - 1u) * CHUNKS;

    var sums: array<vec4f, TALL * WIDE>;
    for (var slice = stretch.first; slice < stretch.end; slice += DEPTH) {
        let chunk = min(slice + depth, CHUNKS - 1u);
        let rounded = Rounded(narrow[start + chunk], select(0.0, scales[start + chunk], slice + depth < CHUNKS));
        digits_x[depth * TILE + line] = rounded.digits;
        scales_x[depth * TILE + line] = rounded.scale * vec2(1.0, select(0.0, sum_digits(rounded.digits), OFFSET));
        let w = fetch(corner.channel + line, chunk);
        bytes_w[depth * TILE + spread(line)] = integers(w);
        scales_w[depth * TILE + spread(line)] = scaling(w);
        workgroupBarrier();
        for (var at = 0u; at < DEPTH * TILE; at += TILE) {
            for (var j = 0u; j < WIDE; j++) {
                let c = at + 16u * j + across + LANES * spread(1u);
                let bytes = array(bytes_w[c.x], bytes_w[c.y], bytes_w[c.z], bytes_w[c.w]);
                let scale = transpose(mat4x2(scales_w[c.x], scales_w[c.y], scales_w[c.z], scales_w[c.w]));
                for (var i = 0u; i < TALL; i++) {
                    let input = digits_x[at + 16u * i + down];
                    let dots = vec4(
                        dot_digits(bytes[0], input), dot_digits(bytes[1], input), dot_digits(bytes[2], input), dot_digits(bytes[3], input),
                    );
                    sums[i * WIDE + j] += dots * scale[0] * scales_x[at + 16u * i + down].x;
                    if OFFSET { sums[i * WIDE + j] += scale[1] * scales_x[at + 16u * i + down].y; }
                }
            }
        }
        workgroupBarrier();
    }

    for (var i = 0u; i < TALL * WIDE; i++) {
        deliver(group, corner.row + 16u * (i / WIDE) + down, corner.channel / 4u + 16u * (i % WIDE) + across, sums[i]);
    }
}
