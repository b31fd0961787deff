// An activation is x * sigmoid(f.x * x + f.y * x³), for a row `f` of the table in src/graph/activation.rs.
// With zeros for `f`, there is none.

fn sigmoid(x: vec4f) -> vec4f { return 1.0 / (1.0 + exp(min(-x, vec4(80.0)))); }

// Past this the sigmoid is flat, and the cube could overflow.
fn bounded(x: vec4f) -> vec4f { return clamp(x, vec4(-100.0), vec4(100.0)); }

fn activate(x: vec4f, f: vec2f) -> vec4f {
    if f.x == 0.0 { return x; }
    let near = bounded(x);
    return x * sigmoid(near * (f.x + f.y * near * near));
}

fn activation_slope(x: vec4f, f: vec2f) -> vec4f {
    let near = bounded(x);
    let u = near * (f.x + f.y * near * near);
    return sigmoid(u) * (1.0 + sigmoid(-u) * near * (f.x + 3.0 * f.y * near * near));
}
