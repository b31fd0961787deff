// The hardware's subgroups, of any width. subgroup_emulated.wgsl is the baseline.
#import common/reduce: THREADS

override FULL_LANES: u32; // the width of every subgroup, or 0 if the driver picks it or the last one may be partly empty

const MAX_SUBGROUPS = THREADS / max(FULL_LANES, 4u);

struct Thread {
    @builtin(local_invocation_index) index: u32,
    @builtin(subgroup_id) subgroup: u32,
    @builtin(num_subgroups) subgroups: u32,
    @builtin(subgroup_invocation_id) lane: u32,
}

fn subgroup_of(thread: Thread) -> u32 { return thread.subgroup; }
fn subgroup_count(thread: Thread) -> u32 { return thread.subgroups; }
fn lane_of(thread: Thread) -> u32 { return thread.lane; }
fn is_leader(thread: Thread) -> bool { return thread.lane == 0u; }
fn subgroup_sum(value: vec4f, thread: Thread) -> vec4f { return subgroupAdd(value); }
fn subgroup_max(value: vec4f, thread: Thread) -> vec4f { return subgroupMax(value); }

// Lane i of the first four gets the sum of component i. On 32 lanes that takes 6 shuffles, where `subgroupAdd` takes 20.
fn reduce_scatter(value: vec4f, thread: Thread) -> f32 {
    let odd = (thread.lane & 1u) != 0u;
    let upper = (thread.lane & 2u) != 0u;
    if FULL_LANES == 0u {
        let sums = subgroupAdd(value);
        return select(select(sums.x, sums.y, odd), select(sums.z, sums.w, odd), upper);
    }
    let pair = select(value.xz, value.yw, odd) + subgroupShuffleXor(select(value.yw, value.xz, odd), 1u);
    var sum = select(pair.x, pair.y, upper) + subgroupShuffleXor(select(pair.y, pair.x, upper), 2u);
    /* unroll */ for (var step = 0u; step < countTrailingZeros(max(FULL_LANES / 4u, 1u)); step++) { sum += subgroupShuffleXor(sum, 4u << step); }
    return sum;
}
