// Attention and its three gradients are one kind of sum. With p = exp(q·k − log_total) and ds = p * (dy·v − dots):
//   y = Σ p v      dq = Σ ds k / √size      dk = Σ ds q      dv = Σ p dy      (the stored q is already divided by √size)
// A workgroup owns one head of a tile's rows, as queries or as keys, and walks the rows of the other side that they
// meet. It computes p as it goes, so no T×T buffer exists, and it alone writes its result.
override OF: u32;

const QUERY = 0u;
const KEY = 1u;
const VALUE = 2u;
const OUTPUT = 3u;
const OWNS_KEYS = OF == KEY || OF == VALUE;
const PULLS = OF == QUERY || OF == KEY; // the sum is over ds, not p
const OWN_HEADS = select(QUERY_HEADS, KV_HEADS, OWNS_KEYS);
const PARTNERS = select(1u, GROUP, OWNS_KEYS); // heads of the other side that one head meets
const RESULT_PITCH = select(OUT_PITCH, KV_PITCH, OWNS_KEYS);
const RESULT_SCALE = select(1.0, inverseSqrt(f32(HEAD_SIZE)), OF == QUERY);
const DOTS_PITCH = (QUERY_HEADS + 3u) / 4u * 4u;

@group(0) @binding(1) var<storage> queries: array<vec4f>;              // [rows, QUERY_HEADS, HEAD_QUADS]
@group(0) @binding(2) var<storage> cache: array<Cached>;
@group(0) @binding(3) var<storage> dy: array<vec4f>;                   // [rows, OUT_PITCH / 4]
@group(0) @binding(4) var<storage, read_write> log_totals: array<f32>; // [rows, QUERY_HEADS]
@group(0) @binding(6) var<storage> dots: array<f32>;                   // [rows, DOTS_PITCH]

fn partner(head: u32, member: u32) -> u32 {
    return select(head / GROUP, head * GROUP + member, OWNS_KEYS);
}

// A row is "scored" by its query or key, and "mixed" by its dy or value. A key's row is its cell.
fn scored(as_key: bool, row: u32, head: u32, quad: u32) -> vec4f {
    if as_key { return from_cache(cache[cache_index(row, head * HEAD_QUADS + quad)]); }
    return queries[(row * QUERY_HEADS + head) * HEAD_QUADS + quad];
}

fn mixed(as_key: bool, row: u32, head: u32, quad: u32) -> vec4f {
    if as_key { return from_cache(cache[cache_index(row, VALUES_AT + head * HEAD_QUADS + quad)]); }
    if OF == OUTPUT { return vec4f(); }
    if HEAD_SIZE % 4u == 0u { return dy[(row * QUERY_HEADS + head) * HEAD_QUADS + quad]; }
    var padded = vec4f();
    for (var i = 0u; i < min(4u, HEAD_SIZE - 4u * quad); i++) {
        let at = row * OUT_PITCH + head * HEAD_SIZE + 4u * quad + i;
        padded[i] = dy[at / 4u][at % 4u];
    }
    return padded;
}
