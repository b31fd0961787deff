// A kernel that has just stored a whole row goes on to prepare it for the next matmul, which saves a dispatch.
fn source(row: u32, quad: u32) -> vec4f { return stored(row, quad); }

fn after_row(row: u32, thread: Thread) {
    storageBarrier();
    prepare_row(row, thread);
}
