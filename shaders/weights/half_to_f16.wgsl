// A quad that is f16 already, for the matrix units.
#import weights/*: Load
#import weights/half: words_of

fn decode_f16(load: Load, quad: u32) -> vec4<f16> { return bitcast<vec4<f16>>(words_of(load, quad)); }
