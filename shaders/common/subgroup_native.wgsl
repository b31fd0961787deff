// The hardware's subgroups, of any width. subgroup_emulated.wgsl is the baseline.
#import common/reduce: THREADS

const MAX_SUBGROUPS = THREADS / 4u;

struct Thread {
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

fn subgroup_of(thread: Thread) -> u32 { return thread.subgroup; }
fn subgroup_count(thread: Thread) -> u32 { return thread.subgroups; }
fn is_leader(thread: Thread) -> bool { return thread.lane == 0u; }
fn subgroup_sum(value: vec4f, thread: Thread) -> vec4f { return subgroupAdd(value); }
fn subgroup_max(value: vec4f, thread: Thread) -> vec4f { return subgroupMax(value); }
