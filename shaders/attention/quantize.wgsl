// Moves a step's keys and values into the cache of cache_q8.wgsl. A workgroup per head of a row, and a thread per quad.
// Queries and keys are first multiplied by an orthogonal Hadamard matrix. That keeps q·k, and it spreads a key's outlier
// over many channels, so that 8 bits round the others more finely.
#import attention/heads: HEAD_QUADS, KV_HEADS, QUERY_HEADS, cache_index
#import common/quad: magnitude_bits
#import common/step: flat_group, row_count, row_of

override OUT_HEADS: u32; // An op that reads another's cache has only its query heads.

const BLOCK_QUADS = HEAD_QUADS & (~HEAD_QUADS + 1u); // The matrix has blocks of the largest power of two that fits evenly.
const WORDS = HEAD_QUADS + 1u;
const TINY = 0x0d000000u; // The bits of about 4e-31, which keeps a head of zeros from dividing by zero.

@group(0) @binding(1) var<storage> staged: array<vec4f>;              // [rows, 2 * KV_HEADS, HEAD_QUADS]
@group(0) @binding(5) var<storage, read_write> queries: array<vec4f>; // [rows, QUERY_HEADS, HEAD_QUADS]
@group(0) @binding(6) var<storage, read_write> cache: array<u32>;

var<workgroup> quads: array<vec4f, HEAD_QUADS>;

fn hadamard(quad: vec4f, thread: u32) -> vec4f {
    let pairs = quad.xxzz + quad.yyww * vec4(1.0, -1.0, 1.0, -1.0);
    var value = pairs.xyxy + pairs.zwzw * vec4(1.0, 1.0, -1.0, -1.0);
    for (var stride = 1u; stride < BLOCK_QUADS; stride *= 2u) {
        quads[thread] = value;
        workgroupBarrier();
        value = quads[thread ^ stride] + select(-value, value, (thread & stride) == 0u);
        workgroupBarrier();
    }
    return value * inverseSqrt(f32(4u * BLOCK_QUADS));
}

@compute @workgroup_size(HEAD_QUADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let row = flat_group(group) / OUT_HEADS;
    if row >= row_count() { return; }
    if flat_group(group) % OUT_HEADS < QUERY_HEADS {
        let at = (row * QUERY_HEADS + flat_group(group) % OUT_HEADS) * HEAD_QUADS + thread;
        queries[at] = hadamard(queries[at], thread);
        return;
    }
    let head = flat_group(group) % OUT_HEADS - QUERY_HEADS;
    var value = staged[(row * 2u * KV_HEADS + head) * HEAD_QUADS + thread];
    if head < KV_HEADS { value = hadamard(value, thread); }

    quads[thread] = value;
    workgroupBarrier();
    var bits = TINY;
    for (var quad = 0u; quad < HEAD_QUADS; quad++) { bits = max(bits, magnitude_bits(quads[quad])); }
    let slot = row_of(row).slot;
    cache[cache_index(slot, head * WORDS + thread, WORDS)] = pack4x8snorm(value / bitcast<f32>(bits));
    if thread == 0u { cache[cache_index(slot, head * WORDS + HEAD_QUADS, WORDS)] = bits; }
}
