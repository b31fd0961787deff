// Takes the place of from_residual.wgsl in a matvec whose input needs no work ahead of the product.
#import common/subgroup_*: Thread

fn begin_rows(first_row: u32, is_first_group: bool, thread: Thread) {}
