// Norms and gates, in place, the results that a scan has stored. A workgroup takes one head of one row.
#import common/quad: LANES
#import common/step: flat_group, row_count, span_index, span_of
#import recurrent/finish_*: finish
#import recurrent/finish_gated: channels_of
#import recurrent/heads: VALUE_HEADS, VALUE_QUADS, VALUE_SIZE
#import recurrent/state: stored_result

override SHORTEST_CHUNKED: u32;

@compute @workgroup_size(VALUE_QUADS)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) quad: u32) {
    let row = flat_group(group) / VALUE_HEADS;
    let head = flat_group(group) % VALUE_HEADS;
    if row >= row_count() { return; }
    if span_of(span_index(row)).rows < SHORTEST_CHUNKED { return; }
    let result = select(vec4f(), stored_result(row, head, channels_of(quad)), 4u * quad + LANES < vec4(VALUE_SIZE));
    finish(row, head, quad, result, true);
}
