// n = (x − mean) / deviation, from moments.wgsl. The kernel's own input is dy.
@group(0) @binding(3) var<storage> norm_input: array<vec4f>; // [rows, IN_QUADS]
@group(0) @binding(4) var<storage> moments: array<vec2f>;

fn normed(row: u32, quad: u32) -> vec4f {
    return within_width((norm_input[row * IN_QUADS + quad] - moments[row].x) * moments[row].y, quad);
}
