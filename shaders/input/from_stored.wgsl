// A kernel that has just stored a whole row goes on to prepare it for the next matmul, which saves a dispatch.
#import common/subgroup_*: Thread
#import input/prepare_*: prepare_row
#import output/*: stored

fn source(row: u32, quad: u32) -> vec4f { return stored(row, quad); }

fn after_row(row: u32, thread: Thread) {
    storageBarrier();
    prepare_row(row, thread);
}
