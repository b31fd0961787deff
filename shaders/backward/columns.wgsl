// gradient += Σ dy over the rows, or Σ dy * n for a norm's gain. A workgroup takes four quads, in 64 runs of rows.
// With SPLITS, it takes only some of the rows, and stores their sum as a row for a second pass to add up.
override TIMES_NORMED: bool;
override SPLITS: u32;

const GROUPS_IN_ROW = (IN_QUADS + 3u) / 4u;

@group(0) @binding(5) var<storage, read_write> gradient: array<vec4f>; // [SPLITS, IN_QUADS]

var<workgroup> runs: array<vec4f, 256>;

@compute @workgroup_size(256)
fn main(@builtin(workgroup_id) group: vec3u, @builtin(local_invocation_index) thread: u32) {
    let split = flat_group(group) / GROUPS_IN_ROW;
    let quad = flat_group(group) % GROUPS_IN_ROW * 4u + thread % 4u;
    var sum = vec4f();
    for (var row = 64u * split + thread / 4u; row < row_count() && quad < IN_QUADS; row += 64u * SPLITS) {
        var term = raw_input(start_of(row), quad);
        if TIMES_NORMED { term *= normed(row, quad); }
        sum += term;
    }
    runs[thread] = sum;
    workgroupBarrier();
    if thread >= 4u || quad >= IN_QUADS || split >= SPLITS { return; }
    for (var run = 1u; run < 64u; run++) { sum += runs[4u * run + thread]; }
    if SPLITS == 1u { gradient[quad] += sum; } else { gradient[split * IN_QUADS + quad] = sum; }
}
