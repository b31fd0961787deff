// For kernels in which eight neighbouring threads take one head of a row, and round it to f16.
#import attention/scales: HEAD_OCTS, SCALES_PITCH, scale_for
#import common/quad: magnitude_bits, unpack_halves
#import common/step: flat_group, row_count

override HEADS: u32; // in a row

const THREADS = 128u;
const OWN_QUADS = (2u * HEAD_OCTS + 7u) / 8u;

alias Quads = array<vec4f, OWN_QUADS>;

@group(0) @binding(5) var<storage, read_write> halves: array<vec2u>; // [rows, HEADS, 2 * HEAD_OCTS]
@group(0) @binding(6) var<storage, read_write> scales: array<f32>;   // [rows, SCALES_PITCH]

var<workgroup> largest: array<u32, THREADS>;

// The threads past the last row repeat its work, so that they reach the barriers, and they store nothing.
struct Head { row: u32, index: u32, present: bool }

fn head_of(group: vec3u, thread: u32) -> Head {
    let flat = (flat_group(group) * THREADS + thread) / 8u;
    return Head(min(flat / HEADS, row_count() - 1u), flat % HEADS, flat / HEADS < row_count());
}

fn own_quad(i: u32, thread: u32) -> u32 {
    return 8u * i + thread % 8u;
}

// Stores the head and its scale, and leaves the rounded values in `quads`. The row's heads start with those of `tensor`.
fn narrow(quads: ptr<function, Quads>, tensor: u32, head: Head, thread: u32) {
    var bits = 0u;
    /* unroll */ for (var i = 0u; i < OWN_QUADS; i++) { bits = max(bits, magnitude_bits((*quads)[i])); }
    largest[thread] = bits;
    workgroupBarrier();
    for (var i = 0u; i < 8u; i++) { bits = max(bits, largest[thread / 8u * 8u + i]); }
    let scale = scale_for(bits);
    if head.present && thread % 8u == 0u { scales[head.row * SCALES_PITCH + tensor + head.index] = scale; }
    /* unroll */ for (var i = 0u; i < OWN_QUADS; i++) {
        let scaled = (*quads)[i] * (1.0 / scale);
        let words = vec2(pack2x16float(scaled.xy), pack2x16float(scaled.zw));
        let quad = own_quad(i, thread);
        if head.present && quad < 2u * HEAD_OCTS { halves[(head.row * HEADS + head.index) * 2u * HEAD_OCTS + quad] = words; }
        (*quads)[i] = unpack_halves(words) * scale;
    }
}
