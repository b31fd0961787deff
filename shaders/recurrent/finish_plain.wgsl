// Stores a head of the delta rule's result as it is.
#import recurrent/state: store_result

// Every thread must call it, and one for each quad `has` a result. It holds a barrier.
fn finish(row: u32, head: u32, quad: u32, result: vec4f, has: bool) {
    if has { store_result(row, head, quad, result); }
    workgroupBarrier();
}
