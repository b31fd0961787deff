// Reads the graph's q, k and v.
#import attention/tensors: K, Q, V, quad_at, within_head

@group(0) @binding(1) var<storage> q: array<f32>; // [rows, OUT_PITCH]
@group(0) @binding(2) var<storage> k: array<f32>; // [rows, KV_PITCH]
@group(0) @binding(3) var<storage> v: array<f32>; // [rows, KV_PITCH]

// `head` counts through the heads of all three.
fn qkv_quad(row: u32, head: u32, quad: u32) -> vec4f {
    let tensor = select(select(Q, K, head >= K), V, head >= V);
    let at = quad_at(tensor, row, head - tensor, quad);
    var value: vec4f;
    if tensor == Q {
        value = vec4(q[at.x], q[at.y], q[at.z], q[at.w]);
    } else if tensor == K {
        value = vec4(k[at.x], k[at.y], k[at.z], k[at.w]);
    } else {
        value = vec4(v[at.x], v[at.y], v[at.z], v[at.w]);
    }
    return select(vec4f(), value, within_head(quad));
}
