// The gradients of a norm. With n = (x − mean) / deviation and g = dy * (offset + gain):
//   dx = (g − n * mean(g * n) − mean(g)) / deviation      dgain = Σ dy * n      dbias = Σ dy
// RMS norm has no mean and no mean(g). A workgroup takes every GROUPS-th row, which it keeps in registers, and stores its
// partial sums for the gain and the bias as one row for columns.wgsl.
#import common/quad: LANES
#import common/reduce: THREADS, workgroup_sum
#import common/step: row_count
#import common/subgroup_*: Thread
#import input/*: after_row
#import output/*: OUT_QUADS, emit

override NORM_WIDTH: u32;
override CENTRE: bool;
override EPS: f32;
override HAS_GAIN: bool;
override GAIN_OFFSET: f32;
override GROUPS: u32;
override GAIN_GRAD: bool;
override BIAS_GRAD: bool;

const HELD = (OUT_QUADS + THREADS - 1u) / THREADS;
const VECTOR_QUADS = (OUT_QUADS + 15u) / 16u * 16u; // a gain or a bias, with its padding
const PARTIALS_PITCH = VECTOR_QUADS * select(1u, 2u, CENTRE);

@group(0) @binding(1) var<storage> dy: array<vec4f>;                   // [rows, OUT_QUADS]
@group(0) @binding(2) var<storage> gain: array<vec4f>;                 // [OUT_QUADS]
@group(0) @binding(3) var<storage> x: array<vec4f>;                    // [rows, OUT_QUADS]
@group(0) @binding(4) var<storage, read_write> partials: array<vec4f>; // [GROUPS, PARTIALS_PITCH]

fn within_norm(values: vec4f, quad: u32) -> vec4f {
    return select(vec4f(), values, 4u * quad + LANES < vec4(NORM_WIDTH));
}

fn gain_of(quad: u32) -> vec4f {
    if HAS_GAIN { return GAIN_OFFSET + gain[min(quad, OUT_QUADS - 1u)]; }
    return vec4(GAIN_OFFSET);
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    var gain_sums: array<vec4f, HELD>;
    var bias_sums: array<vec4f, HELD>;
    for (var row = group.x; row < row_count(); row += GROUPS) {
        var centred: array<vec4f, HELD>;
        var dys: array<vec4f, HELD>;
        var mean = 0.0;
        /* unroll */ for (var i = 0u; i < HELD; i++) {
            let quad = i * THREADS + thread.index;
            centred[i] = within_norm(x[row * OUT_QUADS + min(quad, OUT_QUADS - 1u)], quad);
            dys[i] = within_norm(dy[row * OUT_QUADS + min(quad, OUT_QUADS - 1u)], quad);
            if CENTRE { mean += dot(centred[i], vec4(1.0)); }
        }
        if CENTRE { mean = workgroup_sum(vec4(mean), thread).x / f32(NORM_WIDTH); }

        var sums = vec3f(); // of (x − mean)², g * (x − mean) and g
        /* unroll */ for (var i = 0u; i < HELD; i++) {
            let quad = i * THREADS + thread.index;
            let g = dys[i] * gain_of(quad);
            centred[i] = within_norm(centred[i] - mean, quad);
            sums += vec3(dot(centred[i], centred[i]), dot(g, centred[i]), dot(g, vec4(f32(CENTRE))));
        }
        let means = workgroup_sum(sums.xyzz, thread) / f32(NORM_WIDTH);
        let scale = inverseSqrt(means.x + EPS);

        /* unroll */ for (var i = 0u; i < HELD; i++) {
            let quad = i * THREADS + thread.index;
            let n = centred[i] * scale;
            if GAIN_GRAD { gain_sums[i] += dys[i] * n; }
            if BIAS_GRAD { bias_sums[i] += dys[i]; }
            if quad < OUT_QUADS { emit(row, quad, (dys[i] * gain_of(quad) - n * (means.y * scale) - means.z) * scale); }
        }
        after_row(row, thread);
    }

    /* unroll */ for (var i = 0u; i < HELD; i++) {
        let quad = i * THREADS + thread.index;
        if (GAIN_GRAD || BIAS_GRAD) && quad < VECTOR_QUADS {
            partials[group.x * PARTIALS_PITCH + quad] = gain_sums[i];
            if CENTRE { partials[group.x * PARTIALS_PITCH + VECTOR_QUADS + quad] = bias_sums[i]; }
        }
    }
}
