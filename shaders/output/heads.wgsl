// Takes the query, key and value heads in that order, turns the first two, and writes the last two to the cache.
// RoPE's pairs are neighbours here: q·k does not depend on the order of channels, so the host reorders the weights.
#import attention/cache_*: Cached, to_cache
#import attention/heads: HEAD_QUADS, QUERY_HEADS, QUERY_SCALE, VALUES_AT, cache_index
#import attention/rope: rotate, temperature_at
#import common/step: row_of

override STAGED: bool; // `cache` is only [rows, quads], and attention/quantize.wgsl goes on from there.

@group(0) @binding(5) var<storage, read_write> queries: array<vec4f>; // [rows, QUERY_HEADS, HEAD_QUADS]
@group(0) @binding(6) var<storage, read_write> cache: array<Cached>;

fn emit(row: u32, quad: u32, value: vec4f) {
    const QUERY_QUADS = QUERY_HEADS * HEAD_QUADS;
    let place = row_of(row);
    var result = value;
    if quad < QUERY_QUADS + VALUES_AT { result = rotate(value, place.position, quad % HEAD_QUADS); }
    if quad < QUERY_QUADS {
        queries[row * QUERY_QUADS + quad] = result * (QUERY_SCALE * temperature_at(place.position));
    } else {
        let entry = quad - QUERY_QUADS;
        cache[select(cache_index(place.slot, entry, HEAD_QUADS), row * 2u * VALUES_AT + entry, STAGED)] = to_cache(result);
    }
}
