// Has a scan store what grads.wgsl reads: u and S on the way forwards, or dv and dS on the way back.
#import common/step: Span
#import recurrent/heads: KEY_QUADS, VALUE_QUADS
#import recurrent/saved: STRIDE, boundary_at, update_at
#import recurrent/scan: Place

const KEEPS_U = true;

@group(0) @binding(5) var<storage, read_write> boundaries: array<vec4f>;
@group(0) @binding(6) var<storage, read_write> saved_updates: array<vec4f>;

fn begin(span: Span, place: Place) -> mat4x4f { return mat4x4f(); }
fn end(span: Span, place: Place, block: mat4x4f) {}

// The block is that between `row` and the row before.
fn keep_block(span: Span, place: Place, row: u32, block: mat4x4f) {
    if row % STRIDE != 0u || row <= span.first || place.depth >= KEY_QUADS || place.quad >= VALUE_QUADS { return; }
    let at = boundary_at(row, place.head, place.quad) + place.depth;
    /* unroll */ for (var i = 0u; i < 4u; i++) { boundaries[at + i * KEY_QUADS] = block[i]; }
}

fn keep_update(place: Place, row: u32, result: vec4f) {
    if place.quad < VALUE_QUADS { saved_updates[update_at(row, place.head, place.quad)] = result; }
}
