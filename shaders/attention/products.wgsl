// Attention's two kinds of product in f32. Heads pass through workgroup memory in slices, so they can have any size.
// A thread keeps four lines of the tile, one in each component of a vec4. ACROSS threads share those lines.
#import attention/*: BLOCK, THREADS, load_quad
#import attention/heads: HEAD_QUADS
#import attention/tiles: Block, ROWS, Tile, loader_of, position_at, row_at, slot_at, store_pair, visible
#import common/quad: LANES, outer
#import common/step: TRAINING

const ACROSS = THREADS / (ROWS / 4u);
const COLUMNS = BLOCK / ACROSS; // of a block, for each thread
const SLICES = (HEAD_QUADS + 15u) / 16u;
const SLICE = (HEAD_QUADS + SLICES - 1u) / SLICES;
const OWN_QUADS = (SLICE + ACROSS - 1u) / ACROSS; // of a slice of the result, for each thread
const PITCH = SLICE | 1u;                         // odd, to avoid bank conflicts
const BLOCK_AT = ROWS * PITCH;

alias Scores = array<vec4f, COLUMNS>;
alias Accumulator = array<mat4x4f, SLICES * OWN_QUADS>; // a column for each line

var<workgroup> staged: array<vec4f, (ROWS + BLOCK) * PITCH>; // a slice of the tile, then one of the block
var<workgroup> staged_p: array<vec4f, ROWS / 4u * BLOCK>;

fn lines_of(thread: u32) -> vec4u {
    return thread / ACROSS * 4u + LANES;
}

fn column_of(c: u32, thread: u32) -> u32 {
    return c * ACROSS + thread % ACROSS;
}

// The mask of the thread's lines against its column c.
fn mask_of(tile: Tile, block: Block, c: u32, thread: u32) -> vec4<bool> {
    let positions = min(position_at(tile, 0u) + lines_of(thread), vec4(tile.place.position));
    return visible(tile, positions, vec4(block.start + column_of(c, thread)));
}

const LOADERS = THREADS / BLOCK;
const_assert ROWS == BLOCK;

// A thread's share of one staged row, which starts at `at`.
fn stage(at: u32, tensor: u32, row: u32, head: u32, slice: u32, first: u32) {
    var quads: array<vec4f, (SLICE + LOADERS - 1u) / LOADERS>;
    /* unroll */ for (var i = 0u; i < (SLICE + LOADERS - 1u) / LOADERS; i++) {
        let quad = slice * SLICE + i * LOADERS + first;
        quads[i] = select(vec4f(), load_quad(tensor, row, head, min(quad, HEAD_QUADS - 1u)), quad < HEAD_QUADS);
    }
    /* unroll */ for (var i = 0u; i < (SLICE + LOADERS - 1u) / LOADERS; i++) {
        if i * LOADERS + first < SLICE { staged[at + i * LOADERS + first] = quads[i]; }
    }
}

fn stage_block(tensor: u32, tile: Tile, block: Block, slice: u32, thread: u32) {
    let loader = loader_of(thread, BLOCK, !TRAINING);
    stage(BLOCK_AT + loader.x * PITCH, tensor, slot_at(tile, block, loader.x), block.head, slice, loader.y);
}

// Returns tile · blockᵀ. `tensors` names the tile's tensor and the block's. With `again`, the last call staged the same tile.
fn dot_products(tensors: vec2u, tile: Tile, block: Block, again: bool, thread: u32) -> Scores {
    let loader = loader_of(thread, ROWS, false);
    let at = lines_of(thread) * PITCH;
    var scores: Scores;
    for (var slice = 0u; slice < SLICES; slice++) {
        workgroupBarrier();
        if SLICES > 1u || !again { stage(loader.x * PITCH, tensors.x, row_at(tile, loader.x), tile.head, slice, loader.y); }
        stage_block(tensors.y, tile, block, slice, thread);
        workgroupBarrier();
        for (var quad = 0u; quad < SLICE; quad++) {
            let lines = mat4x4(staged[at.x + quad], staged[at.y + quad], staged[at.z + quad], staged[at.w + quad]);
            /* unroll */ for (var c = 0u; c < COLUMNS; c++) { scores[c] += staged[BLOCK_AT + column_of(c, thread) * PITCH + quad] * lines; }
        }
    }
    return scores;
}

// sums += p · block, or ds · block. A barrier must come between this and the product before it.
fn accumulate(sums: ptr<function, Accumulator>, p: Scores, tensor: u32, tile: Tile, block: Block, thread: u32) {
    let p_at = thread / ACROSS * BLOCK;
    /* unroll */ for (var c = 0u; c < COLUMNS; c++) { staged_p[p_at + column_of(c, thread)] = p[c]; }
    /* unroll */ for (var slice = 0u; slice < SLICES; slice++) {
        if slice > 0u { workgroupBarrier(); }
        stage_block(tensor, tile, block, slice, thread);
        workgroupBarrier();
        for (var column = 0u; column < BLOCK; column++) {
            /* unroll */ for (var o = 0u; o < OWN_QUADS; o++) {
                let quad = min(column_of(o, thread), SLICE - 1u);
                (*sums)[slice * OWN_QUADS + o] += outer(staged_p[p_at + column], staged[BLOCK_AT + column * PITCH + quad]);
            }
        }
    }
}

fn scale_lines(sums: ptr<function, Accumulator>, factors: vec4f) {
    /* unroll */ for (var m = 0u; m < SLICES * OWN_QUADS; m++) {
        let sum = (*sums)[m];
        (*sums)[m] = mat4x4(sum[0] * factors.x, sum[1] * factors.y, sum[2] * factors.z, sum[3] * factors.w);
    }
}

// The lines go through workgroup memory, so that neighbouring threads store neighbouring channels.
fn store_lines(sums: ptr<function, Accumulator>, factors: vec4f, tensor: u32, tile: Tile, thread: u32) {
    scale_lines(sums, factors);
    /* unroll */ for (var slice = 0u; slice < SLICES; slice++) {
        workgroupBarrier();
        /* unroll */ for (var i = 0u; i < 4u * OWN_QUADS; i++) {
            let quad = column_of(i / 4u, thread);
            if quad < SLICE { staged[lines_of(thread)[i % 4u] * PITCH + quad] = (*sums)[slice * OWN_QUADS + i / 4u][i % 4u]; }
        }
        workgroupBarrier();
        for (var pair = thread; pair < ROWS * 2u * SLICE; pair += THREADS) {
            let line = pair / (2u * SLICE);
            let quad = staged[line * PITCH + pair / 2u % SLICE];
            store_pair(tensor, tile, line, slice * 2u * SLICE + pair % (2u * SLICE), select(quad.xy, quad.zw, pair % 2u == 1u));
        }
    }
}
