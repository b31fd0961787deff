// A product in f32, with no optional feature. 16×16 threads each keep BLOCKS² blocks of 4×4 results in registers.
// The next slice is fetched while the current one is multiplied.
const BLOCKS = TILE / 64u;
const DEPTH = 128u / TILE; // chunks in one slice: half the threads load the left operand, and half the right
const LINE = TILE / 4u;
const RIGHT_AT = 16u * DEPTH * LINE;

// Each operand's slice in 4×4 blocks, which hold its quads as they are stored: [depth / 4, quad in block, LINE].
var<workgroup> tiles: array<vec4f, 2u * RIGHT_AT>;

fn stage(at: u32, across: bool, load: u32, chunk: mat4x4f) {
    let place = load_place(across, 0u, 0u, DEPTH, load);
    for (var q = 0u; q < 4u; q++) {
        let quad = 4u * place.y + q;
        tiles[at + select((4u * quad + place.x % 4u) * LINE + place.x / 4u, place.x * LINE + quad, across)] = chunk[q];
    }
}

// Column i is four neighbouring rows or channels, at depth k + i.
fn read_block(at: u32, across: bool, k: u32, block: u32) -> mat4x4f {
    let first = at + k * LINE + block;
    let quads = mat4x4(tiles[first], tiles[first + LINE], tiles[first + 2u * LINE], tiles[first + 3u * LINE]);
    if across { return quads; }
    return transpose(quads);
}

fn left_chunk(place: vec2u) -> mat4x4f {
    if !within_left(place) { return mat4x4f(); }
    let start = start_of(place.x);
    let quad = 4u * (LEFT_FIRST_CHUNK + place.y);
    return mat4x4(raw_input(start, quad), raw_input(start, quad + 1u), raw_input(start, quad + 2u), raw_input(start, quad + 3u));
}

fn fetch_slice(corner: Corner, slice: u32, thread: u32) -> mat4x4f {
    if thread < 128u { return left_chunk(load_place(LEFT_ACROSS, corner.row, slice, DEPTH, thread)); }
    let place = load_place(RIGHT_ACROSS, corner.channel, slice, DEPTH, thread - 128u);
    return decode(fetch(place.x, place.y));
}

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    if flat_group(group) >= group_count() { return; }
    let corner = corner_of(group);
    let stretch = stretch_of(group, DEPTH);
    let down = thread / 16u;
    let across = thread % 16u;

    var sums: array<mat4x4f, BLOCKS * BLOCKS>; // a column for each row
    var next = fetch_slice(corner, stretch.first, thread);
    for (var slice = stretch.first; slice < stretch.end; slice += DEPTH) {
        if thread < 128u { stage(0u, LEFT_ACROSS, thread, next); } else { stage(RIGHT_AT, RIGHT_ACROSS, thread - 128u, next); }
        workgroupBarrier();
        if slice + DEPTH < stretch.end { next = fetch_slice(corner, slice + DEPTH, thread); }
        for (var k = 0u; k < 16u * DEPTH; k += 4u) {
            for (var b = 0u; b < BLOCKS * BLOCKS; b++) {
                let left = read_block(0u, LEFT_ACROSS, k, b / BLOCKS * 16u + down);
                let right = read_block(RIGHT_AT, RIGHT_ACROSS, k, b % BLOCKS * 16u + across);
                sums[b] = sums[b] + outer(left[0], right[0]) + outer(left[1], right[1]) + outer(left[2], right[2]) + outer(left[3], right[3]);
            }
        }
        workgroupBarrier();
    }

    for (var i = 0u; i < 4u * BLOCKS * BLOCKS; i++) {
        let b = i / 4u;
        deliver(group, corner.row + b / BLOCKS * 64u + 4u * down + i % 4u, corner.channel / 4u + b % BLOCKS * 16u + across, sums[b][i % 4u]);
    }
}
