// Reads a value head's q, k and v, or the gradient for its result, with zeros past their ends.
#import common/quad: LANES
#import recurrent/heads: GROUP, KEYS, KEY_HEADS, KEY_SIZE, QKV_PITCH, TILED, VALUE_SIZE, Y_PITCH

@group(0) @binding(1) var<storage> source: array<vec4f>; // qkv, or in the backward kernels dy

// Side 0 is q, and side 1 is k.
fn raw_key(row: u32, head: u32, side: u32, quad: u32) -> vec4f {
    let key_head = select(head / GROUP, head % KEY_HEADS, TILED);
    return head_quad(row * QKV_PITCH + side * KEYS + key_head * KEY_SIZE, KEY_SIZE, quad);
}

fn value_of(row: u32, head: u32, quad: u32) -> vec4f {
    return head_quad(row * QKV_PITCH + 2u * KEYS + head * VALUE_SIZE, VALUE_SIZE, quad);
}

fn dy_of(row: u32, head: u32, quad: u32) -> vec4f {
    return head_quad(row * Y_PITCH + head * VALUE_SIZE, VALUE_SIZE, quad);
}

fn head_quad(start: u32, size: u32, quad: u32) -> vec4f {
    let channels = 4u * quad + LANES;
    let at = start + min(channels, vec4(size - 1u));
    var found = source[at.x / 4u];
    if KEY_SIZE % 4u != 0u || VALUE_SIZE % 4u != 0u {
        found = vec4(source[at.x / 4u][at.x % 4u], source[at.y / 4u][at.y % 4u], source[at.z / 4u][at.z % 4u], source[at.w / 4u][at.w % 4u]);
    }
    return select(vec4f(), found, channels < vec4(size));
}
