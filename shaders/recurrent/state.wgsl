// The delta rule's state between steps, and its result.
#import common/step: Span
#import recurrent/heads: KEY_QUADS, VALUE_HEADS, VALUE_QUADS, VALUE_SIZE, Y_PITCH

@group(0) @binding(5) var<storage, read_write> states: array<vec4f>; // [slots, VALUE_HEADS, 4 * KEY_QUADS, VALUE_QUADS]
@group(0) @binding(6) var<storage, read_write> y: array<f32>;        // [rows, Y_PITCH]

fn block_at(slot: u32, head: u32, depth: u32, quad: u32) -> u32 {
    return ((slot * VALUE_HEADS + head) * KEY_QUADS + depth) * 4u * VALUE_QUADS + quad;
}

fn load_block(span: Span, head: u32, depth: u32, quad: u32) -> mat4x4f {
    if span.position == 0u || depth >= KEY_QUADS || quad >= VALUE_QUADS { return mat4x4f(); }
    let at = block_at(span.from_state, head, depth, quad);
    return mat4x4(states[at], states[at + VALUE_QUADS], states[at + 2u * VALUE_QUADS], states[at + 3u * VALUE_QUADS]);
}

fn store_block(span: Span, head: u32, depth: u32, quad: u32, block: mat4x4f) {
    if depth >= KEY_QUADS || quad >= VALUE_QUADS { return; }
    let at = block_at(span.to_state, head, depth, quad);
    /* unroll */ for (var i = 0u; i < 4u; i++) { states[at + i * VALUE_QUADS] = block[i]; }
}

fn store_result(row: u32, head: u32, quad: u32, result: vec4f) {
    /* unroll */ for (var i = 0u; i < 4u; i++) {
        if 4u * quad + i < VALUE_SIZE { y[row * Y_PITCH + head * VALUE_SIZE + 4u * quad + i] = result[i]; }
    }
}

fn stored_result(row: u32, head: u32, channels: vec4u) -> vec4f {
    let at = row * Y_PITCH + head * VALUE_SIZE + channels;
    return vec4(y[at.x], y[at.y], y[at.z], y[at.w]);
}
