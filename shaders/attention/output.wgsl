// What the forward kernels on tiles.wgsl write.
#import attention/heads: QUERY_HEADS
#import attention/tiles: Tile
#import common/step: TRAINING

@group(0) @binding(4) var<storage, read_write> lse: array<f32>; // [rows, QUERY_HEADS]: the log-sum-exp, for the gradients
@group(0) @binding(5) var<storage, read_write> y: array<f32>;   // [rows, OUT_PITCH]

fn finish_pair(tensor: u32, position: u32, pair: u32, value: vec2f) -> vec2f { return value; }
fn store(tensor: u32, at: u32, value: f32) { y[at] = value; }

fn store_lse(tile: Tile, line: u32, value: f32) {
    if TRAINING && tile.first + line <= tile.last { lse[(tile.first + line) * QUERY_HEADS + tile.head] = value; }
}
