// A quad that is f16 already, for the matrix units.
fn decode_f16(load: Load, quad: u32) -> vec4<f16> { return bitcast<vec4<f16>>(words_of(load, quad)); }
