// Stores gated(z, rms_norm(result)) for a head of the delta rule's result. The norm's gain follows a_log and dt_bias.
#import common/activation: Activation, gated
#import common/quad: LANES
#import recurrent/gates: VECTOR_PITCH, vectors
#import recurrent/heads: VALUE_QUADS, VALUE_SIZE, Y_PITCH
#import recurrent/state: store_result

override NORM_EPS: f32;
override ACTIVATION: Activation;

@group(0) @binding(7) var<storage> z: array<f32>; // [rows, Y_PITCH]

var<workgroup> squares: array<f32, (VALUE_QUADS + 3u) / 4u * 4u>;

// Every thread must call it, and one for each quad `has` a result. It holds a barrier.
fn finish(row: u32, head: u32, quad: u32, result: vec4f, has: bool) {
    let channels = channels_of(quad);
    let at = row * Y_PITCH + head * VALUE_SIZE + channels;
    let gate = vec4(z[at.x], z[at.y], z[at.z], z[at.w]);
    let gain_at = 2u * VECTOR_PITCH + channels;
    let gain = vec4(vectors[gain_at.x], vectors[gain_at.y], vectors[gain_at.z], vectors[gain_at.w]);
    if has { squares[quad] = dot(result, result); }
    workgroupBarrier();
    if !has { return; }
    var sum = 0.0;
    for (var other = 0u; other < VALUE_QUADS; other++) { sum += squares[other]; }
    store_result(row, head, quad, gated(gate, result * inverseSqrt(sum / f32(VALUE_SIZE) + NORM_EPS) * gain, ACTIVATION));
}

// The last channel stands in for those past the head's end.
fn channels_of(quad: u32) -> vec4u { return min(4u * quad + LANES, vec4(VALUE_SIZE - 1u)); }
