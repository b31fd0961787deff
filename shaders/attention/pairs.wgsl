// Inside attention RoPE's pairs are neighbours, since q·k does not depend on the order of channels.
override SPLIT_PAIRS: u32; // In the graph's q and k, each pair i below this is the channels i and i + SPLIT_PAIRS.

// Where a pair of channels lies in a head of the graph's q or k.
fn channels_of(pair: u32) -> vec2u {
    return select(2u * pair + vec2(0u, 1u), vec2(pair, pair + SPLIT_PAIRS), pair < SPLIT_PAIRS);
}
