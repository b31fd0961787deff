// A tile is up to 4 * DOWN consecutive rows of one sequence. A thread has four of them, one in each lane.
override DOWN: u32;
override ACROSS: u32;

const THREADS = DOWN * ACROSS;
const OWN_QUADS = (HEAD_QUADS + ACROSS - 1u) / ACROSS;
const PITCH = HEAD_QUADS | 1u; // odd, to avoid bank conflicts

@group(0) @binding(5) var<storage, read_write> y: array<f32>;

struct Tile {
    first: u32,
    last: u32,
    rows: vec4u, // those that are not present repeat the last
    present: vec4<bool>,
}

fn tile_of(index: u32, thread: u32) -> Tile {
    let first = tile_ends(index).x;
    let last = tile_ends(index).y;
    let rows = first + thread / ACROSS * 4u + LANES;
    return Tile(first, last, min(rows, vec4(last)), rows <= vec4(last));
}

fn scale_rows(quads: mat4x4f, factors: vec4f) -> mat4x4f {
    return mat4x4(quads[0] * factors.x, quads[1] * factors.y, quads[2] * factors.z, quads[3] * factors.w);
}

// One quad of a head, for each of the thread's rows. In y, heads have no padding.
fn write_quad(tile: Tile, pitch: u32, head: u32, quad: u32, quads: mat4x4f) {
    for (var i = 0u; i < 16u; i++) {
        let channel = 4u * quad + i % 4u;
        if tile.present[i / 4u] && channel < HEAD_SIZE { y[tile.rows[i / 4u] * pitch + head * HEAD_SIZE + channel] = quads[i / 4u][i % 4u]; }
    }
}
