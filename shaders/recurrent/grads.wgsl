// All the gradients of one head of the delta rule, for the STRIDE rows between two kept states. With S before those rows,
// dS after them, and the decays of chunk.wgsl taken over all of them:
//   dP = D dy uᵀ,  M = -D dv uᵀ      both below the diagonal, and dP on it too
//   dq = e dy Sᵀ + dP k              dk = read + write = (-e dv Sᵀ + M k) + (f u dSᵀ + dPᵀ q + Mᵀ k)
// The gradient for ln(alpha) is the dot product of the state and its gradient, and falls by q·dq + k·read - k·write with each
// token. TEAM threads share a row.
#import common/step: flat_group, row_count, span_index, span_of
#import recurrent/chunk: FACTORS_AT, GATES_AT, K_AT, record_at
#import recurrent/heads: GRADS_PITCH, GRADS_SIZE, KEY_QUADS, KEY_SIZE, VALUE_HEADS, VALUE_QUADS, VALUE_SIZE
#import recurrent/input: dy_of
#import recurrent/saved: STRIDE, boundary_at, update_at

const TEAM = 8u;
const THREADS = STRIDE * TEAM;
const OWN = (KEY_QUADS + TEAM - 1u) / TEAM;
const PITCH = STRIDE + 1u;

@group(0) @binding(2) var<storage> prepared: array<vec4f>;
@group(0) @binding(3) var<storage> states: array<vec4f>;
@group(0) @binding(4) var<storage> dstates: array<vec4f>;
@group(0) @binding(5) var<storage> us: array<vec4f>;
@group(0) @binding(6) var<storage> dvs: array<vec4f>;
@group(0) @binding(7) var<storage, read_write> y: array<f32>; // [rows, GRADS_PITCH]

var<workgroup> alphas: array<f32, STRIDE>;
var<workgroup> pairs: array<vec2f, STRIDE * PITCH>; // dP and M
var<workgroup> dots: array<vec4f, THREADS>;         // q·dq, k·read, k·write and q·k
var<workgroup> carried: array<f32, THREADS>;        // shares of the dot product of the states
var<workgroup> totals: array<vec2f, STRIDE>;        // a row's share of that, and its fall

// The spare threads of a team repeat the last quad, and their results are not used.
fn depth_of(lane: u32, own: u32) -> u32 { return min(own * TEAM + lane, KEY_QUADS - 1u); }

fn store(at: u32, size: u32, quad: u32, value: vec4f) {
    /* unroll */ for (var i = 0u; i < 4u; i++) {
        if 4u * quad + i < size { y[at + 4u * quad + i] = value[i]; }
    }
}

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let first = flat_group(group) / VALUE_HEADS * STRIDE;
    let head = flat_group(group) % VALUE_HEADS;
    if first >= row_count() { return; }
    let i = thread / TEAM;
    let lane = thread % TEAM;
    let row = min(first + i, row_count() - 1u);
    let is_real = row == first + i;
    let span = span_of(span_index(row));
    let start = max(span.first, first) - first;
    let end = min(span.first + span.rows - first, STRIDE);
    let has_before = span.first < first;
    let has_after = span.first + span.rows > first + STRIDE;
    let gates = prepared[record_at(row, head) + GATES_AT];
    let out = row * GRADS_PITCH + head * GRADS_SIZE;
    if lane == 0u { alphas[i] = gates.y; }

    var dq: array<vec4f, OWN>;
    var read: array<vec4f, OWN>;
    var write: array<vec4f, OWN>;
    var sums: array<vec2f, STRIDE / TEAM>;
    var dbeta = 0.0;
    for (var quad = 0u; quad < VALUE_QUADS; quad++) {
        let dy = dy_of(row, head, quad);
        let dv = dvs[update_at(row, head, quad)];
        let u = us[update_at(row, head, quad)];
        dbeta += dot(dv, u);
        if is_real && quad % TEAM == lane { store(out + 2u * KEY_SIZE, VALUE_SIZE, quad, dv); }
        /* unroll */ for (var own = 0u; own < STRIDE / TEAM; own++) {
            let other = us[update_at(min(first + own * TEAM + lane, row), head, quad)];
            sums[own] += vec2(dot(dy, other), -dot(dv, other));
        }
        if has_before {
            /* unroll */ for (var own = 0u; own < OWN; own++) {
                let at = boundary_at(first, head, quad) + depth_of(lane, own);
                let block = mat4x4(states[at], states[at + KEY_QUADS], states[at + 2u * KEY_QUADS], states[at + 3u * KEY_QUADS]);
                dq[own] += dy * block;
                read[own] -= dv * block;
            }
        }
        if has_after {
            /* unroll */ for (var own = 0u; own < OWN; own++) {
                let at = boundary_at(first + STRIDE, head, quad) + depth_of(lane, own);
                write[own] += u * mat4x4(dstates[at], dstates[at + KEY_QUADS], dstates[at + 2u * KEY_QUADS], dstates[at + 3u * KEY_QUADS]);
            }
        }
    }
    /* unroll */ for (var own = 0u; own < STRIDE / TEAM; own++) { pairs[i * PITCH + own * TEAM + lane] = sums[own]; }
    var share = 0.0;
    if span_of(span_index(first)).first < first {
        for (var at = boundary_at(first, head, 0u) + thread; at < boundary_at(first, head, VALUE_QUADS); at += THREADS) {
            share += dot(states[at], dstates[at]);
        }
    }
    carried[thread] = share;
    workgroupBarrier();

    // Both loops start at the far end and decay their sums as they come nearer. The diagonal adds nothing to alpha's
    // gradient but rounding, so it is left for last.
    for (var j = start; j <= row - first; j++) {
        let pair = select(pairs[i * PITCH + j], vec2f(), j == i);
        /* unroll */ for (var own = 0u; own < OWN; own++) {
            let k = prepared[record_at(first + j, head) + K_AT + depth_of(lane, own)];
            dq[own] = alphas[j] * dq[own] + pair.x * k;
            read[own] = alphas[j] * read[own] + pair.y * k;
        }
    }
    for (var j = end - 1u; j > i; j--) {
        let pair = pairs[j * PITCH + i];
        /* unroll */ for (var own = 0u; own < OWN; own++) {
            let at = record_at(first + j, head) + depth_of(lane, own);
            write[own] = alphas[j] * (write[own] + pair.x * prepared[at] + pair.y * prepared[at + K_AT]);
        }
    }
    var sum = vec4f();
    /* unroll */ for (var own = 0u; own < OWN; own++) {
        let q = prepared[record_at(row, head) + depth_of(lane, own)];
        let k = prepared[record_at(row, head) + K_AT + depth_of(lane, own)];
        if own * TEAM + lane < KEY_QUADS { sum += vec4(dot(q, dq[own]), dot(k, read[own]), dot(k, write[own]), dot(q, k)); }
    }
    dots[thread] = sum;
    workgroupBarrier();

    sum = vec4f();
    share = 0.0;
    for (var other = i * TEAM; other < (i + 1u) * TEAM; other++) {
        sum += dots[other];
        share += carried[other];
    }
    if lane == 0u { totals[i] = vec2(share, sum.x + sum.y - sum.z); }
    workgroupBarrier();
    if !is_real { return; }

    // The gradient of an L2 norm takes out the part along its result.
    let diagonal = pairs[i * PITCH + i].x;
    let along = vec2(f32(KEY_SIZE), 1.0) * (vec2(sum.x, sum.y + sum.z) + diagonal * sum.w);
    let scales = prepared[record_at(row, head) + FACTORS_AT].zw;
    /* unroll */ for (var own = 0u; own < OWN; own++) {
        let q = prepared[record_at(row, head) + depth_of(lane, own)];
        let k = prepared[record_at(row, head) + K_AT + depth_of(lane, own)];
        store(out, KEY_SIZE, own * TEAM + lane, scales.x * (dq[own] + diagonal * k - along.x * q));
        store(out + KEY_SIZE, KEY_SIZE, own * TEAM + lane, scales.y * (read[own] + write[own] + diagonal * q - along.y * k));
    }
    if lane != 0u { return; }
    var dg = 0.0;
    for (var j = 0u; j < STRIDE && has_before; j++) { dg += totals[j].x; }
    for (var j = start; j < i; j++) { dg -= totals[j].y; }
    store(out + GRADS_SIZE - 3u, 3u, 0u, vec4(dbeta * (1.0 - gates.x) / gates.x, dg * gates.w, dg * gates.z, 0.0));
}
