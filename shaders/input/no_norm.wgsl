// Takes the place of norm.wgsl for an input that has none.
#import common/subgroup_*: Thread

const RMS_NORM = false;

struct Moments { mean: vec4f, scale: vec4f }

fn scale_of(squares: vec4f) -> vec4f { return vec4(1.0); }
fn measure(first_row: u32, thread: Thread) -> Moments { return Moments(); }
fn normed(raw: vec4f, quad: u32, moments: Moments, r: u32) -> vec4f { return raw; }
