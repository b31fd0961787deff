// Y = X Wᵀ in f32, with no optional feature. 16×16 threads each keep TALL rows of WIDE quads in registers.
const TALL = TILE / 16u;
const WIDE = TILE / 64u;
const DEPTH = 128u / TILE; // chunks in one slice: half the threads load x, and half the weights

var<workgroup> tile_x: array<vec4f, 4u * DEPTH * TILE>; // [quad, row]
var<workgroup> tile_w: array<vec4f, 4u * DEPTH * TILE>; // [quad, spread(channel)]

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let corner = corner_of(group);
    if corner.channel >= CHANNELS { return; }
    let down = thread / 16u;
    let across = thread % 16u;
    let line = thread % TILE;
    let depth = thread % 128u / TILE;
    let start = start_of(corner.row + line);

    var sums: array<vec4f, TALL * WIDE>;
    for (var slice = 0u; slice < CHUNKS; slice += DEPTH) {
        let chunk = slice + depth;
        if thread < 128u {
            for (var q = 0u; q < 4u; q++) { tile_x[(4u * depth + q) * TILE + line] = raw_input(start, 4u * chunk + q); }
        } else {
            let w = decode(fetch(corner.channel + line, chunk));
            for (var q = 0u; q < 4u; q++) { tile_w[(4u * depth + q) * TILE + spread(line)] = w[q]; }
        }
        workgroupBarrier();
        for (var at = 0u; at < 4u * DEPTH * TILE; at += TILE) {
            for (var j = 0u; j < WIDE; j++) {
                let first = at + 16u * j + across;
                let w = transpose(mat4x4(
                    tile_w[first], tile_w[first + spread(1u)], tile_w[first + spread(2u)], tile_w[first + spread(3u)],
                ));
                for (var i = 0u; i < TALL; i++) {
                    let input = tile_x[at + 16u * i + down];
                    sums[i * WIDE + j] = sums[i * WIDE + j] + w[0] * input.x + w[1] * input.y + w[2] * input.z + w[3] * input.w;
                }
            }
        }
        workgroupBarrier();
    }

    for (var i = 0u; i < TALL * WIDE; i++) {
        finish(corner.row + 16u * (i / WIDE) + down, corner.channel / 4u + 16u * (i % WIDE) + across, sums[i]);
    }
}
