// Reads the cache of cache_q8.wgsl.
#import attention/cache_*: Cached
#import attention/heads: HEAD_QUADS, cache_index

@group(0) @binding(2) var<storage> cache: array<u32>;

// `head` counts through a slot's keys and then its values.
fn load_cached(slot: u32, head: u32, quad: u32) -> Cached {
    const WORDS = HEAD_QUADS + 1u;
    let largest = cache[cache_index(slot, head * WORDS + HEAD_QUADS, WORDS)];
    return Cached(cache[cache_index(slot, head * WORDS + quad, WORDS)], bitcast<f32>(largest));
}
