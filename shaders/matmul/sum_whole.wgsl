// A sum that one workgroup has to itself goes straight to the epilogue.
fn deliver(group: vec3u, row: u32, quad: u32, sum: vec4f) {
    if row < result_rows() && quad < RESULT_QUADS { finish(row, quad, sum); }
}
