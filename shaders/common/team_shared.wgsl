// Teams of eight threads that meet in workgroup memory. Only a team's leader gets the result.
const TEAM = 8u;
const MOST_TEAMS = THREADS / TEAM;

var<workgroup> offers: array<vec4f, THREADS>;

struct Thread {
    @builtin(local_invocation_index) index: u32,
}

fn team_of(thread: Thread) -> u32 { return thread.index / TEAM; }
fn team_count(thread: Thread) -> u32 { return MOST_TEAMS; }
fn leads(thread: Thread) -> bool { return thread.index % TEAM == 0u; }
fn team_sum(value: vec4f, thread: Thread) -> vec4f { return team_fold(value, thread, false); }
fn team_max(value: vec4f, thread: Thread) -> vec4f { return team_fold(value, thread, true); }

fn team_fold(value: vec4f, thread: Thread, largest: bool) -> vec4f {
    offers[thread.index] = value;
    workgroupBarrier();
    var result = value;
    if leads(thread) {
        for (var i = 1u; i < TEAM; i++) { result = fold(result, offers[thread.index + i], largest); }
    }
    workgroupBarrier();
    return result;
}
