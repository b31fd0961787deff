// The baseline's subgroups: eight threads that meet in workgroup memory.
#import common/reduce: THREADS, fold

const SUBGROUP_SIZE = 8u;
const MAX_SUBGROUPS = THREADS / SUBGROUP_SIZE;

var<workgroup> offers: array<vec4f, THREADS>;

struct Thread {
    @builtin(local_invocation_index) index: u32,
}

fn subgroup_of(thread: Thread) -> u32 { return thread.index / SUBGROUP_SIZE; }
fn subgroup_count(thread: Thread) -> u32 { return MAX_SUBGROUPS; }
fn lane_of(thread: Thread) -> u32 { return thread.index % SUBGROUP_SIZE; }
fn is_leader(thread: Thread) -> bool { return lane_of(thread) == 0u; }
fn subgroup_sum(value: vec4f, thread: Thread) -> vec4f { return subgroup_fold(value, thread, false); }
fn subgroup_max(value: vec4f, thread: Thread) -> vec4f { return subgroup_fold(value, thread, true); }

// Only the leader gets the result.
fn subgroup_fold(value: vec4f, thread: Thread, largest: bool) -> vec4f {
    offers[thread.index] = value;
    workgroupBarrier();
    var result = value;
    if is_leader(thread) {
        for (var i = 1u; i < SUBGROUP_SIZE; i++) { result = fold(result, offers[thread.index + i], largest); }
    }
    workgroupBarrier();
    return result;
}

// Lane i of the first four gets the sum of component i.
fn reduce_scatter(value: vec4f, thread: Thread) -> f32 {
    offers[thread.index] = value;
    workgroupBarrier();
    var sum = 0.0;
    for (var i = 0u; i < SUBGROUP_SIZE; i++) { sum += offers[subgroup_of(thread) * SUBGROUP_SIZE + i][thread.index % 4u]; }
    workgroupBarrier();
    return sum;
}
