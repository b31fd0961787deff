alias Cached = vec4f;

fn to_cache(quad: vec4f) -> Cached { return quad; }
fn from_cache(cached: Cached) -> vec4f { return cached; }
