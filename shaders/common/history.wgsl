// The tokens behind the cache. They let a step start before the host has seen the last one's choice.
struct Tokens {
    fed: u32,
    picked: u32,
}

@group(0) @binding(7) var<storage, read_write> history: array<Tokens>; // [slots]
