// The norm as a prologue: (x - mean) / sqrt(variance + eps) * (offset + gain) + bias.
#import common/reduce: THREADS, workgroup_sum
#import common/subgroup_*: Thread
#import input/affine: affine
#import input/rows: BATCH, IN_QUADS, WIDTH, raw_input, within_width

override RMS_NORM: bool; // it has no mean and no bias
override EPS: f32;
override NORM_HAS_GAIN: bool;
override NORM_OFFSET: f32;

const BIAS_AT = (IN_QUADS + 15u) / 16u * 16u;

// Those of BATCH rows, one in each lane.
struct Moments { mean: vec4f, scale: vec4f }

fn scale_of(squares: vec4f) -> vec4f { return inverseSqrt(squares / f32(WIDTH) + EPS); }

fn measure(first_row: u32, thread: Thread) -> Moments {
    var mean = vec4f();
    if !RMS_NORM {
        for (var quad = thread.index; quad < IN_QUADS; quad += THREADS) {
            /* unroll */ for (var r = 0u; r < BATCH; r++) { mean[r] += dot(raw_input(first_row + r, quad), vec4(1.0)); }
        }
        mean = workgroup_sum(mean, thread) / f32(WIDTH);
    }
    var squares = vec4f();
    for (var quad = thread.index; quad < IN_QUADS; quad += THREADS) {
        /* unroll */ for (var r = 0u; r < BATCH; r++) {
            let centred = within_width(raw_input(first_row + r, quad) - mean[r], quad);
            squares[r] += dot(centred, centred);
        }
    }
    return Moments(mean, scale_of(workgroup_sum(squares, thread)));
}

// `raw` is a quad of the row that lane `r` of the moments belongs to.
fn normed(raw: vec4f, quad: u32, moments: Moments, r: u32) -> vec4f {
    let at = min(quad, IN_QUADS - 1u);
    var gains = vec4(NORM_OFFSET);
    if NORM_HAS_GAIN { gains = select(gains + affine[at], affine[at], NORM_OFFSET == 0.0); }
    var result = (raw - moments.mean[r]) * moments.scale[r] * gains;
    if !RMS_NORM { result += affine[BIAS_AT + at]; }
    return within_width(result, quad);
}
