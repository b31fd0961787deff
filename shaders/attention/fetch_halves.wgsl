// In training, coop_products.wgsl takes what narrow.wgsl stores: f16, with a scale for each head of each row.
#import attention/heads: KV_HEADS, QUERY_HEADS
#import attention/scales: HEAD_OCTS, SCALES_PITCH
#import attention/tensors: DY, V
#import common/quad: unpack_halves

struct Oct { halves: vec4u, scale: f32 }

@group(0) @binding(1) var<storage> qkv: array<vec4u>;  // [rows, QUERY_HEADS + 2 * KV_HEADS, HEAD_OCTS]
@group(0) @binding(2) var<storage> scales: array<f32>; // [rows, SCALES_PITCH]
@group(0) @binding(3) var<storage> dy: array<vec4u>;   // [rows, QUERY_HEADS, HEAD_OCTS]

fn scale_at(tensor: u32, row: u32, head: u32) -> f32 {
    return scales[row * SCALES_PITCH + tensor + head];
}

fn fetch_oct(tensor: u32, row: u32, head: u32, oct: u32) -> Oct {
    if tensor == DY { return Oct(dy[(row * QUERY_HEADS + head) * HEAD_OCTS + oct], scale_at(DY, row, head)); }
    return Oct(qkv[(row * (V + KV_HEADS) + tensor + head) * HEAD_OCTS + oct], scale_at(tensor, row, head));
}

fn scale_of(oct: Oct) -> f32 {
    return oct.scale;
}

fn widen(oct: Oct, factor: f32) -> mat2x4f {
    return mat2x4(unpack_halves(oct.halves.xy) * (oct.scale * factor), unpack_halves(oct.halves.zw) * (oct.scale * factor));
}

fn load_quad(tensor: u32, row: u32, head: u32, quad: u32) -> vec4f {
    let quads = widen(fetch_oct(tensor, row, head, quad / 2u), 1.0);
    return select(quads[0], quads[1], quad % 2u == 1u);
}
