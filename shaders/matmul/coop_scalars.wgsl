// coop.wgsl's tiles as scalars, the only form that Metal loads matrices from.
#import attention/coop_products | matmul/*: tiles

alias TileElement = f16;
const ELEMENTS_IN_QUAD = 4u;

fn put(quad: u32, value: vec4<f16>) {
    for (var i = 0u; i < 4u; i++) { tiles[4u * quad + i] = value[i]; }
}
