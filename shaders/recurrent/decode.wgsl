// The gated delta rule on short spans, token by token. A workgroup takes one head of one span, and holds its state in
// registers: a thread has a quad of value channels, for one part of the key channels.
#import common/quad: outer
#import common/step: flat_group, span_of, table
#import recurrent/finish_*: finish
#import recurrent/gates: gates_of, scales_of
#import recurrent/heads: KEY_QUADS, VALUE_HEADS, VALUE_QUADS
#import recurrent/input: raw_key, value_of
#import recurrent/state: load_block, store_block

override SHORTEST_CHUNKED: u32;

const PARTS = min(256u / VALUE_QUADS, KEY_QUADS);
const OWN = (KEY_QUADS + PARTS - 1u) / PARTS;
const THREADS = PARTS * VALUE_QUADS;

// Each thread's share of the state's products with q and with k, and each part's of q·q, k·k and q·k.
var<workgroup> products: array<mat2x4f, THREADS>;
var<workgroup> dots: array<vec4f, PARTS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let index = flat_group(group) / VALUE_HEADS;
    let head = flat_group(group) % VALUE_HEADS;
    if index >= table.spans { return; }
    let span = span_of(index);
    if span.rows >= SHORTEST_CHUNKED { return; }
    let part = thread / VALUE_QUADS;
    let quad = thread % VALUE_QUADS;

    var blocks: array<mat4x4f, OWN>;
    /* unroll */ for (var i = 0u; i < OWN; i++) { blocks[i] = load_block(span, head, part * OWN + i, quad); }
    for (var row = span.first; row < span.first + span.rows; row++) {
        let gates = gates_of(row, head);
        let v = value_of(row, head, quad);
        var keys: array<vec4f, OWN>;
        var product = mat2x4f();
        var sums = vec4f();
        /* unroll */ for (var i = 0u; i < OWN; i++) {
            let q = raw_key(row, head, 0u, part * OWN + i);
            keys[i] = raw_key(row, head, 1u, part * OWN + i);
            product += blocks[i] * mat2x4(q, keys[i]);
            sums += vec4(dot(q, q), dot(keys[i], keys[i]), dot(q, keys[i]), 0.0);
        }
        products[thread] = product;
        if quad == 0u { dots[part] = sums; }
        workgroupBarrier();

        product = mat2x4f();
        sums = vec4f();
        for (var other = 0u; other < PARTS; other++) {
            product += products[other * VALUE_QUADS + quad];
            sums += dots[other];
        }
        let scales = scales_of(sums.xy);
        // With k's scale in u, the raw k serves for the rest.
        let u = gates.x * scales.y * (v - gates.y * scales.y * product[1]);
        /* unroll */ for (var i = 0u; i < OWN; i++) { blocks[i] = gates.y * blocks[i] + outer(keys[i], u); }
        finish(row, head, quad, scales.x * (gates.y * product[0] + sums.z * u), part == 0u);
    }
    /* unroll */ for (var i = 0u; i < OWN; i++) { store_block(span, head, part * OWN + i, quad, blocks[i]); }
}
