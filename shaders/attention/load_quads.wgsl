// Reads a cache whose quads stand alone.
#import attention/cache_*: Cached
#import attention/heads: HEAD_QUADS, cache_index

@group(0) @binding(2) var<storage> cache: array<Cached>;

// `head` counts through a slot's keys and then its values.
fn load_cached(slot: u32, head: u32, quad: u32) -> Cached {
    return cache[cache_index(slot, head * HEAD_QUADS + quad, HEAD_QUADS)];
}
