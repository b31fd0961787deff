// Reads what output/heads.wgsl stores, and dy.
#import attention/cache_*: from_cache
#import attention/heads: HEAD_QUADS, HEAD_SIZE, QUERY_HEADS
#import attention/load_*: load_cached
#import attention/tensors: DY, K, Q, quad_at, within_head

@group(0) @binding(1) var<storage> queries: array<vec4f>; // [rows, QUERY_HEADS, HEAD_QUADS]
@group(0) @binding(3) var<storage> dy: array<vec4f>;      // [rows, OUT_PITCH / 4]

// The row of a key or a value is its slot.
fn load_quad(tensor: u32, row: u32, head: u32, quad: u32) -> vec4f {
    if tensor == Q { return queries[(row * QUERY_HEADS + head) * HEAD_QUADS + quad]; }
    if tensor != DY { return from_cache(load_cached(row, tensor - K + head, quad)); }
    if HEAD_SIZE % 4u == 0u { return dy[(row * QUERY_HEADS + head) * HEAD_QUADS + quad]; }
    let at = quad_at(DY, row, head, quad);
    return select(vec4f(), vec4(dy_at(at.x), dy_at(at.y), dy_at(at.z), dy_at(at.w)), within_head(quad));
}

fn dy_at(at: u32) -> f32 {
    return dy[at / 4u][at % 4u];
}
