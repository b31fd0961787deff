// The norm as a prologue: (x - mean) / sqrt(variance + eps) * gain + bias. Needs rows.wgsl and reduce.wgsl.
override NORM: bool;
override CENTRE: bool; // layer norm; RMS norm has no mean and no bias
override EPS: f32;
override BATCH: u32;   // rows measured together, one in each lane

const BIAS_AT = (IN_QUADS + 15u) / 16u * 16u;

@group(0) @binding(2) var<storage> affine: array<vec4f>; // the gains, then at BIAS_AT the biases

struct Moments { mean: vec4f, scale: vec4f }

fn measure(first_row: u32, thread: Thread) -> Moments {
    if !NORM { return Moments(); }
    var mean = vec4f();
    if CENTRE {
        for (var quad = thread.index; quad < IN_QUADS; quad += THREADS) {
            for (var r = 0u; r < BATCH; r++) { mean[r] += dot(raw_input(start_of(first_row + r), quad), vec4(1.0)); }
        }
        mean = workgroup_sum(mean, thread) / f32(WIDTH);
    }
    var squares = vec4f();
    for (var quad = thread.index; quad < IN_QUADS; quad += THREADS) {
        for (var r = 0u; r < BATCH; r++) {
            let centred = within_width(raw_input(start_of(first_row + r), quad) - mean[r], quad);
            squares[r] += dot(centred, centred);
        }
    }
    return Moments(mean, inverseSqrt(workgroup_sum(squares, thread) / f32(WIDTH) + EPS));
}

// A quad of row `first_row + r`.
fn input_quad(first_row: u32, r: u32, quad: u32, moments: Moments) -> vec4f {
    let raw = raw_input(start_of(first_row + r), quad);
    if !NORM { return raw; }
    let at = min(quad, IN_QUADS - 1u);
    var normed = (raw - moments.mean[r]) * moments.scale[r] * affine[at];
    if CENTRE { normed += affine[BIAS_AT + at]; }
    return within_width(normed, quad);
}

fn input_chunk(first_row: u32, r: u32, chunk: u32, moments: Moments) -> mat4x4f {
    return mat4x4(
        input_quad(first_row, r, 4u * chunk, moments),
        input_quad(first_row, r, 4u * chunk + 1u, moments),
        input_quad(first_row, r, 4u * chunk + 2u, moments),
        input_quad(first_row, r, 4u * chunk + 3u, moments),
    );
}
