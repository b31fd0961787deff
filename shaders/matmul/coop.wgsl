// A product on the matrix units, with f16 inputs and f32 sums. DOWN × ACROSS subgroups each own TALL × WIDE matrices.
// The next slice is fetched into registers while the current one is multiplied.
enable f16;
enable wgpu_cooperative_matrix;

override THREADS: u32; // DOWN * ACROSS subgroups of the widest kind
override DOWN: u32;
override ACROSS: u32;
override DEPTH: u32;   // chunks in one slice
override NARROW_CHUNKS: u32;

const TALL = TILE / DOWN / SIDE;
const WIDE = TILE / ACROSS / SIDE;
const LOADS = (TILE * DEPTH + THREADS - 1u) / THREADS;
// In quads; the padding avoids bank conflicts.
const LEFT_PITCH = select(4u * DEPTH, TILE / 4u, LEFT_ACROSS) + 2u;
const RIGHT_PITCH = select(4u * DEPTH, TILE / 4u, RIGHT_ACROSS) + 2u;
const RIGHT_AT = TILE * (4u * DEPTH + 2u);
const MATRIX = SIDE * SIDE;

struct Halves { @align(16) quads: array<vec4<f16>, 4> }

@group(0) @binding(1) var<storage> narrow: array<Halves>; // [rows, NARROW_CHUNKS]
@group(0) @binding(2) var<storage> scales: array<f32>;    // one for each row, or one for all if they lie across

var<workgroup> tiles: array<Slot, 2u * RIGHT_AT * SLOTS_IN_QUAD>; // each operand's slice, as it is stored
// A matrix's elements cannot be read, so results reach the epilogue through memory.
var<workgroup> results: array<f32, DOWN * ACROSS * MATRIX>;

struct Slice { inputs: array<Halves, LOADS>, chunks: array<Chunk, LOADS> }

fn fetch_slice(corner: Corner, slice: u32, thread: u32) -> Slice {
    var fetched: Slice;
    for (var i = 0u; i < LOADS; i++) {
        let left = load_place(LEFT_ACROSS, corner.row, slice, DEPTH, i * THREADS + thread);
        let right = load_place(RIGHT_ACROSS, corner.channel, slice, DEPTH, i * THREADS + thread);
        if within_left(left) && left.y < NARROW_CHUNKS { fetched.inputs[i] = narrow[left.x * NARROW_CHUNKS + LEFT_FIRST_CHUNK + left.y]; }
        fetched.chunks[i] = fetch(right.x, right.y);
    }
    return fetched;
}

fn stage(fetched: Slice, thread: u32) {
    for (var i = 0u; i < LOADS; i++) {
        if i * THREADS + thread >= TILE * DEPTH { continue; }
        let left = load_place(LEFT_ACROSS, 0u, 0u, DEPTH, i * THREADS + thread);
        let right = load_place(RIGHT_ACROSS, 0u, 0u, DEPTH, i * THREADS + thread);
        let w = decode(fetched.chunks[i]);
        for (var q = 0u; q < 4u; q++) {
            put(left.x * LEFT_PITCH + 4u * left.y + q, fetched.inputs[i].quads[q]);
            put(RIGHT_AT + right.x * RIGHT_PITCH + 4u * right.y + q, vec4<f16>(w[q]));
        }
    }
}

fn load_left(row: u32, k: u32) -> Inputs {
    const STRIDE = LEFT_PITCH * SLOTS_IN_QUAD;
    if LEFT_ACROSS { return coopLoad<Inputs>(&tiles[k * STRIDE + row / 4u * SLOTS_IN_QUAD], STRIDE); }
    return coopLoadT<Inputs>(&tiles[row * STRIDE + k / 4u * SLOTS_IN_QUAD], STRIDE);
}

fn load_right(channel: u32, k: u32) -> Weights {
    const STRIDE = RIGHT_PITCH * SLOTS_IN_QUAD;
    if RIGHT_ACROSS { return coopLoadT<Weights>(&tiles[k * STRIDE + (RIGHT_AT + channel / 4u) * SLOTS_IN_QUAD], STRIDE); }
    return coopLoad<Weights>(&tiles[channel * STRIDE + (RIGHT_AT + k / 4u) * SLOTS_IN_QUAD], STRIDE);
}

// The corner, within the tile, of a subgroup's matrix (i, j).
fn place(owner: u32, i: u32, j: u32) -> Corner {
    return Corner((owner / ACROSS * TALL + i) * SIDE, (owner % ACROSS * WIDE + j) * SIDE);
}

fn deliver_results(group: vec3u, corner: Corner, i: u32, j: u32, thread: u32) {
    for (var at = 4u * thread; at < DOWN * ACROSS * MATRIX; at += 4u * THREADS) {
        let matrix = place(at / MATRIX, i, j);
        let row = corner.row + matrix.row + at % MATRIX / SIDE;
        let sum = vec4(results[at], results[at + 1u], results[at + 2u], results[at + 3u]);
        let scale = scales[select(min(row, row_count() - 1u), 0u, LEFT_ACROSS)];
        deliver(group, row, (corner.channel + matrix.channel + at % SIDE) / 4u, sum * scale);
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    // naga cannot tell that the result of `flat_group` is uniform, which matrix operations need.
    if group.y * FOLD + group.x >= group_count() { return; }
    let corner = corner_of(group);
    let stretch = stretch_of(group, DEPTH);
    // Where the driver picks narrower subgroups, the extra ones repeat the others' work.
    let owner = subgroup % (DOWN * ACROSS);

    var sums: array<Sums, TALL * WIDE>;
    var next = fetch_slice(corner, stretch.first, thread);
    for (var slice = stretch.first; slice < stretch.end; slice += DEPTH) {
        stage(next, thread);
        workgroupBarrier();
        if slice + DEPTH < stretch.end { next = fetch_slice(corner, slice + DEPTH, thread); }
        for (var k = 0u; k < 16u * DEPTH; k += SIDE) {
            var columns: array<Weights, WIDE>;
            for (var j = 0u; j < WIDE; j++) { columns[j] = load_right(place(owner, 0u, j).channel, k); }
            for (var i = 0u; i < TALL; i++) {
                let inputs = load_left(place(owner, i, 0u).row, k);
                for (var j = 0u; j < WIDE; j++) { sums[i * WIDE + j] = coopMultiplyAdd(inputs, columns[j], sums[i * WIDE + j]); }
            }
        }
        workgroupBarrier();
    }

    for (var m = 0u; m < TALL * WIDE; m++) {
        let sum = sums[m];
        let at = owner * MATRIX;
        let stride = SIDE;
        coopStoreT(sum, &results[at], stride);
        workgroupBarrier();
        deliver_results(group, corner, m / WIDE, m % WIDE, thread);
        workgroupBarrier();
    }
}
