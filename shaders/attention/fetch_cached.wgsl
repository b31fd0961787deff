// In prefill, coop_products.wgsl takes its blocks from the paged cache.
#import attention/cache_*: Cached, exponent_of, from_cache
#import attention/heads: HEAD_QUADS
#import attention/load_*: load_cached
#import attention/scales: scale_for
#import attention/tensors: K

struct Oct { low: Cached, high: Cached }

fn fetch_oct(tensor: u32, slot: u32, head: u32, oct: u32) -> Oct {
    var fetched = Oct(load_cached(slot, tensor - K + head, 2u * oct), Cached());
    if HEAD_QUADS % 2u == 0u || 2u * oct + 1u < HEAD_QUADS { fetched.high = load_cached(slot, tensor - K + head, 2u * oct + 1u); }
    return fetched;
}

fn scale_of(oct: Oct) -> f32 {
    return scale_for(max(exponent_of(oct.low), exponent_of(oct.high)) << 23u);
}

fn widen(oct: Oct, factor: f32) -> mat2x4f {
    return mat2x4(from_cache(oct.low) * factor, from_cache(oct.high) * factor);
}
