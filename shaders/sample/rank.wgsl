// Finds the candidate at which a running count or mass passes a limit. The histogram gives its bucket.
// A radix select on (key, id) then searches that bucket, a byte at a time, with a thread for each value of the byte.
#import common/reduce: THREADS
#import sample/buckets: Buckets, Candidate, key_of, mass_of, prefix_sum
#import sample/pick: VOCAB, rankings

@group(0) @binding(2) var<storage> candidates: array<Candidate>; // [picks, VOCAB], sorted by bucket

// The candidates among which the limit is passed.
struct Crossing {
    index: u32,    // their bucket, or their byte
    member: u32,   // the id, if there is just one
    before: vec2u, // the count and mass of all that rank higher
    @size(16) own: vec2u,
}

var<workgroup> counts: array<atomic<u32>, THREADS>;
var<workgroup> masses: array<atomic<u32>, THREADS>;
var<workgroup> members: array<atomic<u32>, THREADS>;
var<workgroup> crossing: Crossing;

fn crosses(before: vec2u, own: vec2u, measure: u32, limit: u32) -> bool {
    return before[measure] <= limit && limit - before[measure] < own[measure];
}

fn crossing_bucket(pick: u32, buckets: Buckets, measure: u32, limit: u32, thread: u32) -> Crossing {
    var before = buckets.prefix.before;
    /* unroll */ for (var i = 0u; i < 4u; i++) {
        let own = vec2(buckets.counts[i], buckets.masses[i]);
        if crosses(before, own, measure, limit) {
            crossing = Crossing(4u * thread + i, candidates[pick * VOCAB + before.x].id, before, own);
        }
        before += own;
    }
    return workgroupUniformLoad(&crossing);
}

// `limit` must be less than the sum over all candidates.
fn first_past(pick: u32, buckets: Buckets, measure: u32, limit: u32, thread: u32) -> Crossing {
    let bucketing = rankings[pick].bucketing;
    let bucket = crossing_bucket(pick, buckets, measure, limit, thread);
    var found = bucket;
    var prefix = vec2u();
    var mask = vec2u();
    for (var digit = 0u; digit < 8u && found.own.x != 1u; digit++) {
        let shift = 24u - 8u * (digit % 4u);
        let place = select(vec2(0u, 1u << shift), vec2(1u << shift, 0u), digit < 4u);
        atomicStore(&counts[thread], 0u);
        atomicStore(&masses[thread], 0u);
        workgroupBarrier();
        for (var i = thread; i < bucket.own.x; i += THREADS) {
            let candidate = candidates[pick * VOCAB + bucket.before.x + i];
            // Both words start at their first bit that can differ.
            let key = key_of(candidate, bucketing) - bucket.index * bucketing.width;
            let words = vec2(key << countLeadingZeros(bucketing.width), candidate.id << countLeadingZeros(VOCAB));
            if any((words & mask) != prefix) { continue; }
            let byte = (select(words.y, words.x, digit < 4u) >> shift) & 255u;
            atomicAdd(&counts[byte], 1u);
            atomicAdd(&masses[byte], mass_of(candidate.probability));
            atomicStore(&members[byte], candidate.id);
        }
        workgroupBarrier();

        let own = vec2(atomicLoad(&counts[thread]), atomicLoad(&masses[thread]));
        let before = found.before + prefix_sum(own, thread).before;
        if crosses(before, own, measure, limit) { crossing = Crossing(thread, atomicLoad(&members[thread]), before, own); }
        found = workgroupUniformLoad(&crossing);
        prefix |= found.index * place;
        mask |= 255u * place;
    }
    return found;
}
