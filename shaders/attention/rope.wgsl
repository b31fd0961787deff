// RoPE on a head whose pairs are neighbours: (u, v) → ROPE_MAGNITUDE (u cos − v sin, u sin + v cos).
#import common/step: table

override ROPE_PAIRS: u32;       // Only this many pairs rotate. With no RoPE it is 0.
override ROPE_MAGNITUDE: f32;
override SHORT_CONTEXT: u32;    // Sequences of up to this many tokens take LongRoPE's short frequencies. Without those it is 0.
override TEMPERATURE_BETA: f32; // 0 stands for no temperature
override TEMPERATURE_INTERVAL: u32;

const ROPE_QUADS = (ROPE_PAIRS + 1u) / 2u;
const ROPE_SETS = select(1u, 2u, SHORT_CONTEXT > 0u);

@group(0) @binding(7) var<storage> rope_table: array<vec4f>; // [positions, ROPE_SETS, ROPE_QUADS]: cos, sin, cos, sin

fn rotate(value: vec4f, position: u32, quad: u32) -> vec4f {
    if quad >= ROPE_QUADS { return value; }
    let is_short = SHORT_CONTEXT > 0u && table.longest <= SHORT_CONTEXT;
    var turn = rope_table[(position * ROPE_SETS + u32(is_short)) * ROPE_QUADS + quad] * ROPE_MAGNITUDE;
    if ROPE_PAIRS % 2u == 1u && quad == ROPE_PAIRS / 2u { turn = vec4(turn.xy, 1.0, 0.0); }
    return value * turn.xxzz + vec4(-value.y, value.x, -value.w, value.z) * turn.yyww;
}

// The rotation and the temperature of one pair.
fn rotate_pair(value: vec2f, position: u32, pair: u32) -> vec2f {
    let rotated = rotate(value.xyxy, position, pair / 2u);
    return select(rotated.xy, rotated.zw, pair % 2u == 1u) * temperature_at(position);
}

// The factor of a whole query head.
fn temperature_at(position: u32) -> f32 {
    if TEMPERATURE_BETA == 0.0 { return 1.0; }
    return 1.0 + TEMPERATURE_BETA * log(f32(1u + position / TEMPERATURE_INTERVAL));
}
