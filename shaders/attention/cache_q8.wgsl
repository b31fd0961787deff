// A quad in 32 bits: four 8-bit fractions of its head's largest magnitude. quantize.wgsl writes them.
// In the cache, each head is a word for each quad, and then that magnitude.

struct Cached { fractions: u32, largest: f32 }

fn from_cache(cached: Cached) -> vec4f {
    return unpack4x8snorm(cached.fractions) * cached.largest;
}

fn exponent_of(cached: Cached) -> u32 {
    return bitcast<u32>(cached.largest) >> 23u;
}
