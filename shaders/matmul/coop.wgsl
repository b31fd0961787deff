// Y = X Wᵀ on the matrix units, with f16 inputs and f32 sums. DOWN × ACROSS subgroups each own TALL × WIDE matrices.
// The next slice is fetched into registers while the current one is multiplied.
enable f16;
enable wgpu_cooperative_matrix;

override THREADS: u32; // DOWN * ACROSS subgroups of the widest kind
override DOWN: u32;
override ACROSS: u32;
override DEPTH: u32;   // chunks in one slice

const TALL = TILE / DOWN / SIDE;
const WIDE = TILE / ACROSS / SIDE;
const LOADS = (TILE * DEPTH + THREADS - 1u) / THREADS;
const PITCH = 4u * DEPTH + 2u; // in quads; the padding avoids bank conflicts
const STRIDE = PITCH * SLOTS_IN_QUAD;
const MATRIX = SIDE * SIDE;

struct Halves { @align(16) quads: array<vec4<f16>, 4> }

@group(0) @binding(1) var<storage> narrow: array<Halves>; // [rows, CHUNKS]
@group(0) @binding(2) var<storage> scales: array<f32>;    // [rows]

var<workgroup> tiles: array<Slot, 2u * TILE * STRIDE>; // the rows of x, then the channels
// A matrix's elements cannot be read, so results reach the epilogue through memory.
var<workgroup> results: array<f32, DOWN * ACROSS * MATRIX>;

struct Slice { inputs: array<Halves, LOADS>, chunks: array<Chunk, LOADS> }

fn fetch_slice(corner: Corner, slice: u32, thread: u32) -> Slice {
    var fetched: Slice;
    for (var i = 0u; i < LOADS; i++) {
        let line = (i * THREADS + thread) / DEPTH;
        let chunk = slice + thread % DEPTH;
        if chunk < CHUNKS { fetched.inputs[i] = narrow[min(corner.row + line, row_count() - 1u) * CHUNKS + chunk]; }
        fetched.chunks[i] = fetch(corner.channel + line, chunk);
    }
    return fetched;
}

fn stage(fetched: Slice, thread: u32) {
    for (var i = 0u; i < LOADS; i++) {
        let line = (i * THREADS + thread) / DEPTH;
        if line >= TILE { continue; }
        let at = line * PITCH + 4u * (thread % DEPTH);
        let w = decode(fetched.chunks[i]);
        for (var q = 0u; q < 4u; q++) {
            put(at + q, fetched.inputs[i].quads[q]);
            put(TILE * PITCH + at + q, vec4<f16>(w[q]));
        }
    }
}

// The corner, within the tile, of a subgroup's matrix (i, j).
fn place(owner: u32, i: u32, j: u32) -> Corner {
    return Corner((owner / ACROSS * TALL + i) * SIDE, (owner % ACROSS * WIDE + j) * SIDE);
}

fn finish_results(corner: Corner, i: u32, j: u32, thread: u32) {
    for (var at = 4u * thread; at < DOWN * ACROSS * MATRIX; at += 4u * THREADS) {
        let matrix = place(at / MATRIX, i, j);
        let row = corner.row + matrix.row + at % MATRIX / SIDE;
        let sum = vec4(results[at], results[at + 1u], results[at + 2u], results[at + 3u]);
        finish(row, (corner.channel + matrix.channel + at % SIDE) / 4u, sum * scales[min(row, row_count() - 1u)]);
    }
}

@compute @workgroup_size(THREADS)
fn main(
    @builtin(workgroup_id) group: vec3u,
    @builtin(local_invocation_index) thread: u32,
    @builtin(subgroup_id) subgroup: u32,
) {
    let corner = corner_of(group);
    if corner.channel >= CHANNELS { return; }
    // Where the driver picks narrower subgroups, the extra ones repeat the others' work.
    let owner = subgroup % (DOWN * ACROSS);

    var sums: array<Sums, TALL * WIDE>;
    var next = fetch_slice(corner, 0u, thread);
    for (var slice = DEPTH; slice < CHUNKS + DEPTH; slice += DEPTH) {
        stage(next, thread);
        workgroupBarrier();
        if slice < CHUNKS { next = fetch_slice(corner, slice, thread); }
        for (var k = 0u; k < 16u * DEPTH; k += SIDE) {
            let along = k / 4u * SLOTS_IN_QUAD;
            var columns: array<Weights, WIDE>;
            for (var j = 0u; j < WIDE; j++) {
                columns[j] = coopLoad<Weights>(&tiles[(TILE + place(owner, 0u, j).channel) * STRIDE + along], STRIDE);
            }
            for (var i = 0u; i < TALL; i++) {
                let inputs = coopLoadT<Inputs>(&tiles[place(owner, i, 0u).row * STRIDE + along], STRIDE);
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
        finish_results(corner, m / WIDE, m % WIDE, thread);
        workgroupBarrier();
    }
}
