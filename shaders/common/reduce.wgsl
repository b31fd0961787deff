// Sums and maxima over a workgroup, four at a time. Every thread must call them. Needs a team_*.wgsl.
override THREADS: u32;

var<workgroup> team_results: array<vec4f, MOST_TEAMS>;

fn workgroup_sum(value: vec4f, thread: Thread) -> vec4f { return across_teams(team_sum(value, thread), thread, false); }
fn workgroup_max(value: vec4f, thread: Thread) -> vec4f { return across_teams(team_max(value, thread), thread, true); }

fn fold(a: vec4f, b: vec4f, largest: bool) -> vec4f {
    return select(a + b, max(a, b), largest);
}

fn across_teams(team_result: vec4f, thread: Thread, largest: bool) -> vec4f {
    if leads(thread) { team_results[team_of(thread)] = team_result; }
    workgroupBarrier();
    var result = team_results[0];
    for (var team = 1u; team < team_count(thread); team++) { result = fold(result, team_results[team], largest); }
    workgroupBarrier();
    return result;
}
