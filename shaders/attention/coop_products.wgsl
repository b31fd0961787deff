// Attention's two kinds of product on the matrix units, with f16 inputs and f32 sums. Each of four subgroups keeps SIDE
// lines of the tile in its matrices. A matrix's elements cannot be read or written, so whatever works on elements goes
// through `scores` and `tiles`, where ACROSS neighbouring threads share a line.
// The left operand of `accumulate` is staged as p, the probabilities. In the gradients, ds takes its place too.
#import attention/*: BLOCK, THREADS, load_quad
#import attention/fetch_*: Oct, fetch_oct, widen
#import attention/heads: HEAD_QUADS, HEAD_SIZE
#import attention/scales: HEAD_OCTS, scale_for
#import attention/scores_*: ScoreSlot, get_scores, put_scores
#import attention/tiles: Block, ROWS, Tile, block_of, loader_of, position_at, row_at, slot_at, store_pair, visible
#import common/quad: LANES, magnitude_bits
#import common/step: TRAINING
#import matmul/*: put
#import matmul/coop_*: ELEMENTS_IN_QUAD, Inputs, SIDE, Sums, TileElement, Weights

enable f16;
enable wgpu_cooperative_matrix;

const ACROSS = THREADS / ROWS;
const QUADS = BLOCK / 4u / ACROSS;           // of a line of scores, for each thread
const WIDE = BLOCK / SIDE;                   // matrices along a block
const DEEP = (HEAD_SIZE + SIDE - 1u) / SIDE; // matrices along a head
const PIECES = (DEEP + WIDE - 1u) / WIDE;    // of a head, each as wide as the scores
const LOADERS = THREADS / BLOCK;
const LOADS = (DEEP * SIDE / 8u + LOADERS - 1u) / LOADERS;

// In quads. Each pitch is an odd multiple of 16 bytes, which aligns the matrices and avoids bank conflicts.
const PITCH = (DEEP * SIDE / 8u | 1u) * 2u;
const P_PITCH = BLOCK / 4u + 2u;
const SCORES_PITCH = BLOCK / 4u + 1u;
const P_AT = 2u * BLOCK * PITCH;

alias Lines = array<Inputs, DEEP>;
alias Accumulator = array<Sums, DEEP>;
alias Fetched = array<Oct, LOADS>;

var<workgroup> tiles: array<TileElement, (P_AT + ROWS * P_PITCH) * ELEMENTS_IN_QUAD>; // two blocks, then p or ds
var<workgroup> scores: array<ScoreSlot, ROWS * SCORES_PITCH * ELEMENTS_IN_QUAD>;

struct Worker {
    thread: u32,
    line: u32,
    quad: u32, // the first of its quads in the line
    top: u32,  // the subgroup's first line
}

// Where the driver picks narrower subgroups, the extra ones repeat the others' work.
fn worker_of(thread: u32, subgroup: u32) -> Worker {
    return Worker(thread, thread / ACROSS, thread % ACROSS * QUADS, subgroup % (ROWS / SIDE) * SIDE);
}

fn line_scores(me: Worker, quad: u32) -> vec4f {
    return get_scores(me.line * SCORES_PITCH + quad);
}

fn stage_p(me: Worker, quad: u32, value: vec4f) {
    put(P_AT + me.line * P_PITCH + quad, vec4<f16>(value));
}

// The mask of a quad of the thread's line.
fn mask_of(tile: Tile, block: Block, me: Worker, quad: u32) -> vec4<bool> {
    return visible(tile, vec4(position_at(tile, me.line)), block.start + 4u * quad + LANES);
}

// The largest and the sum of a value over the threads of a line.
fn across_line(value: f32, me: Worker) -> vec2f {
    workgroupBarrier();
    put_scores(me.line * SCORES_PITCH + me.quad, vec4(value));
    workgroupBarrier();
    var found = vec2f();
    /* unroll */ for (var i = 0u; i < ACROSS; i++) {
        let other = line_scores(me, i * QUADS).x;
        found = vec2(max(found.x, other), found.y + other);
    }
    return found;
}

fn load_p(me: Worker, j: u32) -> Inputs {
    let at = P_AT + me.top * P_PITCH + j * SIDE / 4u;
    return coopLoadT<Inputs>(&tiles[at * ELEMENTS_IN_QUAD], P_PITCH * ELEMENTS_IN_QUAD);
}

fn sums_at(me: Worker, j: u32) -> u32 {
    return (me.top * SCORES_PITCH + j * SIDE / 4u) * ELEMENTS_IN_QUAD;
}

fn store_sums(sums: Sums, me: Worker, j: u32) {
    let at = sums_at(me, j);
    let stride = SCORES_PITCH * ELEMENTS_IN_QUAD;
    coopStoreT(sums, &scores[at], stride);
}

// The thread's quad i of its line of a tensor. It has QUADS of them in each piece of the head.
fn line_quad(tensor: u32, tile: Tile, me: Worker, i: u32) -> vec4f {
    let quad = i / QUADS * BLOCK / 4u + me.quad + i % QUADS;
    let value = load_quad(tensor, row_at(tile, me.line), tile.head, min(quad, HEAD_QUADS - 1u));
    return select(vec4f(), value, quad < HEAD_QUADS);
}

// Loads a tensor of the tile, and returns the scale of the thread's line.
fn load_lines(lines: ptr<function, Lines>, tensor: u32, tile: Tile, me: Worker) -> f32 {
    var quads: array<vec4f, PIECES * QUADS>;
    var bits = 0u;
    /* unroll */ for (var i = 0u; i < PIECES * QUADS; i++) {
        quads[i] = line_quad(tensor, tile, me, i);
        bits = max(bits, magnitude_bits(quads[i]));
    }
    let scale = across_line(scale_for(bits), me).x;
    /* unroll */ for (var d = 0u; d < DEEP; d++) {
        if d % WIDE == 0u {
            if d > 0u { workgroupBarrier(); }
            /* unroll */ for (var i = 0u; i < QUADS; i++) { stage_p(me, me.quad + i, quads[d / WIDE * QUADS + i] * (1.0 / scale)); }
            workgroupBarrier();
        }
        (*lines)[d] = load_p(me, d % WIDE);
    }
    return scale;
}

// A block waits in registers, so that its trip from memory overlaps the products before it.
fn fetch_block(tensor: u32, tile: Tile, index: u32, me: Worker) -> Fetched {
    let block = block_of(tile, index);
    let loader = loader_of(me.thread, BLOCK, !TRAINING);
    let slot = slot_at(tile, block, loader.x);
    var fetched: Fetched;
    /* unroll */ for (var i = 0u; i < LOADS; i++) {
        let oct = i * LOADERS + loader.y;
        if (i + 1u) * LOADERS <= HEAD_OCTS || oct < HEAD_OCTS { fetched[i] = fetch_oct(tensor, slot, block.head, oct); }
    }
    return fetched;
}

// Stores the fetched block in workgroup memory, as block 0 or 1. `scale` is at least the scale of each fetched oct.
fn stage(staged: u32, fetched: Fetched, scale: f32, me: Worker) {
    let loader = loader_of(me.thread, BLOCK, !TRAINING);
    /* unroll */ for (var i = 0u; i < LOADS; i++) {
        let oct = i * LOADERS + loader.y;
        if (i + 1u) * LOADERS <= DEEP * SIDE / 8u || oct < DEEP * SIDE / 8u {
            let quads = widen(fetched[i], 1.0 / scale);
            let at = (staged * BLOCK + loader.x) * PITCH + 2u * oct;
            put(at, vec4<f16>(quads[0]));
            put(at + 1u, vec4<f16>(quads[1]));
        }
    }
}

fn staged_at(staged: u32, j: u32, d: u32) -> u32 {
    return ((staged * BLOCK + j * SIDE) * PITCH + d * SIDE / 4u) * ELEMENTS_IN_QUAD;
}

// sums += lines · blockᵀ, over matrix d of the head.
fn add_dot_products(sums: ptr<function, array<Sums, WIDE>>, lines: Inputs, staged: u32, d: u32) {
    /* unroll */ for (var j = 0u; j < WIDE; j++) {
        (*sums)[j] = coopMultiplyAdd(lines, coopLoad<Weights>(&tiles[staged_at(staged, j, d)], PITCH * ELEMENTS_IN_QUAD), (*sums)[j]);
    }
}

// scores = lines · blockᵀ
fn dot_products(lines: ptr<function, Lines>, staged: u32, me: Worker) {
    var sums: array<Sums, WIDE>;
    /* unroll */ for (var d = 0u; d < DEEP; d++) { add_dot_products(&sums, (*lines)[d], staged, d); }
    /* unroll */ for (var j = 0u; j < WIDE; j++) { store_sums(sums[j], me, j); }
}

// sums += p · block
fn accumulate(sums: ptr<function, Accumulator>, staged: u32, me: Worker) {
    /* unroll */ for (var j = 0u; j < WIDE; j++) {
        let p = load_p(me, j);
        /* unroll */ for (var d = 0u; d < DEEP; d++) {
            (*sums)[d] = coopMultiplyAdd(p, coopLoadT<Weights>(&tiles[staged_at(staged, j, d)], PITCH * ELEMENTS_IN_QUAD), (*sums)[d]);
        }
    }
}

// Multiplies each line of what the subgroups have just stored by the factor of the line's threads.
fn scale_scores(factor: f32, me: Worker) {
    workgroupBarrier();
    /* unroll */ for (var i = 0u; i < QUADS; i++) { put_scores(me.line * SCORES_PITCH + me.quad + i, line_scores(me, me.quad + i) * factor); }
    workgroupBarrier();
}

fn scale_lines(sums: ptr<function, Accumulator>, factor: f32, me: Worker) {
    /* unroll */ for (var piece = 0u; piece < PIECES; piece++) {
        workgroupBarrier();
        /* unroll */ for (var j = 0u; j < WIDE; j++) {
            if piece * WIDE + j < DEEP { store_sums((*sums)[(piece * WIDE + j) % DEEP], me, j); }
        }
        scale_scores(factor, me);
        /* unroll */ for (var j = 0u; j < WIDE; j++) {
            if piece * WIDE + j < DEEP { (*sums)[(piece * WIDE + j) % DEEP] = coopLoadT<Sums>(&scores[sums_at(me, j)], SCORES_PITCH * ELEMENTS_IN_QUAD); }
        }
    }
}

// Stores each line times its factor. Neighbouring threads store neighbouring channels.
fn store_lines(sums: ptr<function, Accumulator>, factor: f32, tensor: u32, tile: Tile, me: Worker) {
    /* unroll */ for (var piece = 0u; piece < PIECES; piece++) {
        workgroupBarrier();
        /* unroll */ for (var j = 0u; j < WIDE; j++) {
            if piece * WIDE + j < DEEP { store_sums((*sums)[(piece * WIDE + j) % DEEP], me, j); }
        }
        scale_scores(factor, me);
        for (var pair = me.thread; pair < ROWS * BLOCK / 2u; pair += THREADS) {
            let line = pair / (BLOCK / 2u);
            let quad = get_scores(line * SCORES_PITCH + pair / 2u % (BLOCK / 4u));
            store_pair(tensor, tile, line, piece * BLOCK / 2u + pair % (BLOCK / 2u), select(quad.xy, quad.zw, pair % 2u == 1u));
        }
    }
}
