// Sums and maxima over a workgroup, four at a time. Every thread must call them.
#import common/subgroup_*: MAX_SUBGROUPS, Thread, is_leader, subgroup_count, subgroup_max, subgroup_of, subgroup_sum

override THREADS: u32;

var<workgroup> subgroup_results: array<vec4f, MAX_SUBGROUPS>;

fn workgroup_sum(value: vec4f, thread: Thread) -> vec4f { return across_subgroups(subgroup_sum(value, thread), thread, false); }
fn workgroup_max(value: vec4f, thread: Thread) -> vec4f { return across_subgroups(subgroup_max(value, thread), thread, true); }

fn fold(a: vec4f, b: vec4f, largest: bool) -> vec4f {
    return select(a + b, max(a, b), largest);
}

fn across_subgroups(subgroup_result: vec4f, thread: Thread, largest: bool) -> vec4f {
    if is_leader(thread) { subgroup_results[subgroup_of(thread)] = subgroup_result; }
    workgroupBarrier();
    var result = subgroup_results[0];
    for (var subgroup = 1u; subgroup < subgroup_count(thread); subgroup++) { result = fold(result, subgroup_results[subgroup], largest); }
    workgroupBarrier();
    return result;
}
