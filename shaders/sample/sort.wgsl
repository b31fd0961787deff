// A counting sort of the candidates by bucket. Within a bucket they are in any order.
// One workgroup per pick and slice, a thread per quad.
#import common/reduce: THREADS
#import common/step: flat_group, table
#import common/subgroup_*: Thread
#import sample/buckets: BY_COUNT, Candidate, Placed, bucket_of, buckets_of
#import sample/pick: BUCKETS, NO_TOKEN, SLICES, VOCAB, VOCAB_QUADS, pick_of, rankings

@group(0) @binding(2) var<storage, read_write> candidates: array<Candidate>; // [picks, VOCAB]
@group(0) @binding(5) var<storage> placed: array<Placed>;                    // [picks, VOCAB_QUADS]

var<workgroup> starts: array<u32, BUCKETS>;

@compute @workgroup_size(THREADS)
fn main(@builtin(workgroup_id) group: vec3u, thread: Thread) {
    let pick = flat_group(group) / SLICES;
    if pick >= table.picks { return; }
    if pick_of(pick).coldness == 0.0 { return; }
    let quad = flat_group(group) % SLICES * THREADS + thread.index;
    let own = placed[pick * VOCAB_QUADS + min(quad, VOCAB_QUADS - 1u)];
    let bucketing = rankings[pick].bucketing;

    let buckets = buckets_of(pick, thread.index);
    var start = buckets.prefix.before[BY_COUNT];
    /* unroll */ for (var i = 0u; i < 4u; i++) {
        starts[4u * thread.index + i] = start;
        start += buckets.counts[i];
    }
    workgroupBarrier();

    /* unroll */ for (var i = 0u; i < 4u; i++) {
        let candidate = Candidate(4u * quad + i, own.probabilities[i]);
        if quad < VOCAB_QUADS && own.indices[i] != NO_TOKEN {
            candidates[pick * VOCAB + starts[bucket_of(candidate, bucketing)] + own.indices[i]] = candidate;
        }
    }
}
