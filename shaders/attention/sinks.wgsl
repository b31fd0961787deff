// A sink is one more score in each of its head's softmaxes, and has no value.
#import attention/heads: LOG2_E

override SINKS: bool;

@group(0) @binding(6) var<storage> sinks: array<f32>; // [QUERY_HEADS]

// The state of four online softmaxes. `rescale` brings the weighted sums to the new maximum.
struct Softmax { row_max: vec4f, row_sum: vec4f, rescale: vec4f }

fn with_sink(head: u32, row_max: vec4f, row_sum: vec4f) -> Softmax {
    if !SINKS { return Softmax(row_max, row_sum, vec4(1.0)); }
    let sink = vec4(sinks[head] * LOG2_E);
    let new_max = max(row_max, sink);
    let rescale = exp2(row_max - new_max);
    return Softmax(new_max, row_sum * rescale + exp2(sink - new_max), rescale);
}
