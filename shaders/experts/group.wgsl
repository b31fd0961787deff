// The pairs of one expert, from the lists of sort.wgsl.
#import experts/lists: PAIRS_AT, STARTS_AT

@group(0) @binding(22) var<storage> lists: array<u32>;

var<private> group_start: u32;
var<private> group_end: u32;

fn open_group(expert: u32) {
    group_start = lists[STARTS_AT + expert];
    group_end = lists[STARTS_AT + expert + 1u];
}

fn group_size() -> u32 { return group_end - group_start; }

// Rows past the last repeat it. An empty group gives a pair of another.
fn pair_at(row: u32) -> u32 { return lists[PAIRS_AT + min(group_start + row, max(group_end, 1u) - 1u)]; }
