// Teams that are the hardware's subgroups, of any width. team_shared.wgsl is the baseline.
const MOST_TEAMS = THREADS / 4u;

struct Thread {
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_id) team: u32,
    @builtin(num_subgroups) teams: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

fn team_of(thread: Thread) -> u32 { return thread.team; }
fn team_count(thread: Thread) -> u32 { return thread.teams; }
fn leads(thread: Thread) -> bool { return thread.lane == 0u; }
fn team_sum(value: vec4f, thread: Thread) -> vec4f { return subgroupAdd(value); }
fn team_max(value: vec4f, thread: Thread) -> vec4f { return subgroupMax(value); }
