// Y = X Wᵀ on packed int8 dot products. 16×16 threads each keep TALL rows of WIDE quads in registers.
#import common/quad: LANES
#import common/step: flat_group
#import input/round: Digits, Rounded, dot_digits, sum_digits
#import matmul/result: TILE_ROWS
#import matmul/slice: fetch_slice, slice_after, stage_slice
#import matmul/tile: TILE_COLS, deliver, group_count, tile_of
#import weights/*: LOAD_QUADS, Load, scaling
#import weights/blocks: signed_bytes
#import weights/matrix: CHUNKS, OFFSET

const THREADS = 256u;
const TALL = TILE_ROWS / 16u;
const WIDE = TILE_COLS / 64u;
const DEPTH = 256u / TILE_COLS;
const LEFT_LOAD_QUADS = 4u;
const LEFT_ROW_LOADS = CHUNKS;

alias Left = Rounded;

@group(0) @binding(1) var<storage> prepared: array<Digits>; // [rows, CHUNKS]
@group(0) @binding(2) var<storage> scales: array<f32>;      // [rows, CHUNKS]

var<workgroup> digits_x: array<Digits, DEPTH * TILE_ROWS>; // [chunk, row]
var<workgroup> scales_x: array<vec2f, DEPTH * TILE_ROWS>;  // the scale, and the chunk's sum
var<workgroup> bytes_w: array<vec4u, DEPTH * TILE_COLS>;   // [chunk, spread(channel)]
var<workgroup> scales_w: array<vec2f, DEPTH * TILE_COLS>;

// Where channel c goes in a tile, so that threads with neighbouring quads read neighbouring words.
fn spread(c: u32) -> u32 {
    return c % 4u * (TILE_COLS / 4u) + c / 4u;
}

fn fetch_left(row: u32, chunk: u32) -> Left {
    return Rounded(prepared[row * CHUNKS + chunk], scales[row * CHUNKS + chunk]);
}

fn stage_left(place: vec2u, left: Left, inside: bool) {
    let at = place.y * TILE_ROWS + place.x;
    digits_x[at] = left.digits;
    scales_x[at] = select(0.0, left.scale, inside) * vec2(1.0, select(0.0, sum_digits(left.digits), OFFSET));
}

fn stage_right(place: vec2u, w: Load) {
    /* unroll */ for (var c = 0u; c < LOAD_QUADS / 4u; c++) {
        let at = (LOAD_QUADS / 4u * place.y + c) * TILE_COLS + spread(place.x);
        bytes_w[at] = vec4(signed_bytes(w, 4u * c), signed_bytes(w, 4u * c + 1u), signed_bytes(w, 4u * c + 2u), signed_bytes(w, 4u * c + 3u));
        scales_w[at] = scaling(w, 4u * c);
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if flat_group(group) >= group_count() { return; }
    let tile = tile_of(group);
    let down = thread / 16u;
    let across = thread % 16u;

    var sums: array<vec4f, TALL * WIDE>;
    var next = fetch_slice(tile, tile.first, thread);
    for (var slice = tile.first; slice < tile.end; slice += DEPTH) {
        stage_slice(next, tile, slice, thread);
        workgroupBarrier();
        next = fetch_slice(tile, slice_after(tile, slice), thread);
        for (var chunk = 0u; chunk < DEPTH; chunk++) {
            /* unroll */ for (var j = 0u; j < WIDE; j++) {
                let c = chunk * TILE_COLS + 16u * j + across + LANES * spread(1u);
                let bytes = array(bytes_w[c.x], bytes_w[c.y], bytes_w[c.z], bytes_w[c.w]);
                let scale = transpose(mat4x2(scales_w[c.x], scales_w[c.y], scales_w[c.z], scales_w[c.w]));
                /* unroll */ for (var i = 0u; i < TALL; i++) {
                    let at = chunk * TILE_ROWS + 16u * i + down;
                    let input = digits_x[at];
                    let dots = vec4(
                        dot_digits(bytes[0], input), dot_digits(bytes[1], input), dot_digits(bytes[2], input), dot_digits(bytes[3], input),
                    );
                    sums[i * WIDE + j] += dots * scale[0] * scales_x[at].x;
                    if OFFSET { sums[i * WIDE + j] += scale[1] * scales_x[at].y; }
                }
            }
        }
        workgroupBarrier();
    }

    // The loop stays rolled, so that the epilogue is compiled once.
    for (var i = 0u; i < TALL * WIDE; i++) {
        var sum: vec4f;
        /* unroll */ for (var j = 0u; j < TALL * WIDE; j++) { sum = select(sum, sums[j], i == j); }
        deliver(tile, 16u * (i / WIDE) + down, 16u * (i % WIDE) + across, sum);
    }
}
