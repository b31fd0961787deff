#import common/quad: magnitude_bits

alias Cached = vec4f;

fn to_cache(quad: vec4f) -> Cached { return quad; }
fn from_cache(cached: Cached) -> vec4f { return cached; }
fn exponent_of(cached: Cached) -> u32 { return magnitude_bits(cached) >> 23u; }
