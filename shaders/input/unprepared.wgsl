// No matmul waits for the rows of this kernel. Where one does, from_stored.wgsl takes this part's place.
#import common/subgroup_*: Thread

fn after_row(row: u32, thread: Thread) {}
