// The activation functions and their slopes, for a row `f` of the table in src/graph/activation.rs.
// `f` is always a constant, so only one branch is compiled.

const IDENTITY = 0u;
const SWISH = 1u;   // x * sigmoid(linear * x + cubic * x³)
const ERF = 2u;     // x * normal_cdf(x)
const SIGMOID = 3u;
const TANH = 4u;    // tanh(linear * x) / linear

struct Activation {
    form: u32,
    linear: f32,
    cubic: f32,
    limit: f32, // if not 0, x is at most this, and a gate multiplies clamp(up, −limit, limit) + 1
}

fn sigmoid(x: vec4f) -> vec4f { return 1.0 / (1.0 + exp(min(-x, vec4(80.0)))); }

// Past this the sigmoid is flat, and the cube could overflow.
fn bounded(x: vec4f) -> vec4f { return clamp(x, vec4(-100.0), vec4(100.0)); }

// `min` and `clamp` may drop a NaN, which has to reach the logits.
fn keep_nan(x: vec4f, result: vec4f) -> vec4f {
    return select(result, x, (bitcast<vec4u>(x) & vec4(0x7fffffffu)) > vec4(0x7f800000u));
}

// Metal's own tanh overflows. Near zero the sigmoid's form cancels, so the Taylor series takes over.
fn safe_tanh(x: vec4f) -> vec4f {
    let s = x * x;
    let series = x * (1.0 + s * (-1.0 / 3.0 + s * (2.0 / 15.0 + s * (-17.0 / 315.0 + s * (62.0 / 2835.0)))));
    return select(2.0 * sigmoid(2.0 * x) - 1.0, series, abs(x) < vec4(0.25));
}

// Formula 7.1.26 of Abramowitz and Stegun, which is within 1.5e-7 of erf.
fn normal_cdf(x: vec4f) -> vec4f {
    let t = 1.0 / (1.0 + 0.3275911 * sqrt(0.5) * abs(x));
    let series = 0.254829592 + t * (-0.284496736 + t * (1.421413741 + t * (-1.453152027 + t * 1.061405429)));
    let tail = 0.5 * t * series * exp(-0.5 * x * x);
    return select(1.0 - tail, tail, x < vec4f());
}

fn activate(x: vec4f, f: Activation) -> vec4f {
    if f.form == IDENTITY { return x; }
    if f.form == ERF { return x * normal_cdf(bounded(x)); }
    if f.form == SIGMOID { return keep_nan(x, sigmoid(x)); }
    if f.form == TANH { return keep_nan(x, safe_tanh(bounded(f.linear * x)) / f.linear); }
    var limited = x;
    if f.limit != 0.0 { limited = keep_nan(x, min(x, vec4(f.limit))); }
    let near = bounded(limited);
    return limited * sigmoid(near * (f.linear + f.cubic * near * near));
}

fn activation_slope(x: vec4f, f: Activation) -> vec4f {
    let near = bounded(x);
    if f.form == IDENTITY { return vec4(1.0); }
    if f.form == ERF { return normal_cdf(near) + near * exp(-0.5 * near * near) * inverseSqrt(radians(360.0)); }
    if f.form == SIGMOID { return sigmoid(x) * sigmoid(-x); }
    if f.form == TANH { return 4.0 * sigmoid(2.0 * f.linear * x) * sigmoid(-2.0 * f.linear * x); }
    let u = near * (f.linear + f.cubic * near * near);
    let slope = sigmoid(u) * (1.0 + sigmoid(-u) * near * (f.linear + 3.0 * f.cubic * near * near));
    if f.limit == 0.0 { return slope; }
    return select(slope, vec4f(), x > vec4(f.limit));
}

fn clamped_up(up: vec4f, f: Activation) -> vec4f {
    if f.limit == 0.0 { return up; }
    return keep_nan(up, clamp(up, vec4(-f.limit), vec4(f.limit)) + 1.0);
}

// activation(gate) * up, and its gradients for `gate` and for `up`.
fn gated(gate: vec4f, up: vec4f, f: Activation) -> vec4f { return activate(gate, f) * clamped_up(up, f); }

fn gate_grad(dy: vec4f, gate: vec4f, up: vec4f, f: Activation) -> vec4f { return dy * clamped_up(up, f) * activation_slope(gate, f); }

fn up_grad(dy: vec4f, gate: vec4f, up: vec4f, f: Activation) -> vec4f {
    if f.limit == 0.0 { return dy * activate(gate, f); }
    return select(dy * activate(gate, f), vec4f(), abs(up) > vec4(f.limit));
}
