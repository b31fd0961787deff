// Attention's tensors, and where their channels lie in the graph's values.
#import attention/heads: HEAD_SIZE, KV_HEADS, KV_PITCH, OUT_PITCH, QUERY_HEADS
#import attention/pairs: channels_of
#import common/quad: LANES

// Each tensor is named by its first head, in a row that has the heads of all.
const Q = 0u;
const K = QUERY_HEADS;
const V = K + KV_HEADS;
const DY = V + KV_HEADS;
const Y = DY;

// The indices of a pair of channels. The pair may lie past the head's end.
fn pair_at(tensor: u32, row: u32, head: u32, pair: u32) -> vec2u {
    let channels = select(2u * pair + vec2(0u, 1u), channels_of(pair), tensor < V);
    return row * select(OUT_PITCH, KV_PITCH, tensor == K || tensor == V) + head * HEAD_SIZE + channels;
}

// The indices of a quad of channels. A channel past the head's end gets the index of the head's first channel.
fn quad_at(tensor: u32, row: u32, head: u32, quad: u32) -> vec4u {
    let at = vec4(pair_at(tensor, row, head, 2u * quad), pair_at(tensor, row, head, 2u * quad + 1u));
    return select(pair_at(tensor, row, head, 0u).xxxx, at, within_head(quad));
}

fn within_head(quad: u32) -> vec4<bool> {
    return 4u * quad + LANES < vec4(HEAD_SIZE);
}
