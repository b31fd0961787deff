// Has a forward scan go from one state to the next, and store y.
#import common/step: Span, TRAINING
#import recurrent/scan: Place
#import recurrent/state: load_block, store_block, store_result

const KEEPS_U = false;

fn begin(span: Span, place: Place) -> mat4x4f { return load_block(span, place.head, place.depth, place.quad); }
fn keep_block(span: Span, place: Place, row: u32, block: mat4x4f) {}
fn keep_update(place: Place, row: u32, result: vec4f) { store_result(row, place.head, place.quad, result); }

fn end(span: Span, place: Place, block: mat4x4f) {
    if !TRAINING { store_block(span, place.head, place.depth, place.quad, block); }
}
