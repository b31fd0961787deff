// coop.wgsl's tiles as vectors, which Vulkan can load matrices from and which take wide stores.
#import attention/coop_products | matmul/*: tiles

alias TileElement = vec4<f16>;
const ELEMENTS_IN_QUAD = 1u;

fn put(quad: u32, value: vec4<f16>) {
    tiles[quad] = value;
}
