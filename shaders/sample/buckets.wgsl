// A draw ranks the candidates by a key, and then by id. Many workgroups sort them into buckets of neighbouring keys,
// so that the one workgroup that draws has only a bucket or two to search.
#import common/reduce: THREADS
#import sample/pick: BUCKETS, Bucketing, histograms

const BY_COUNT = 0u; // a pair of sums holds a count of candidates, then their mass
const BY_MASS = 1u;
// Probabilities are summed as integers, so that the order of the additions does not matter.
const CERTAIN = 2147483648.0;

struct Candidate { id: u32, probability: f32 }

// Four neighbouring tokens, each with its index in its bucket, or NO_TOKEN if it is no candidate.
struct Placed { probabilities: vec4f, indices: vec4u }

struct Prefix { before: vec2u, total: vec2u }

// A thread's four neighbouring buckets.
struct Buckets { counts: vec4u, masses: vec4u, prefix: Prefix }

var<workgroup> addends: array<vec2u, THREADS>;
var<workgroup> sixteens: array<vec2u, THREADS / 16u>;

fn mass_of(probability: f32) -> u32 {
    return u32(round(probability * CERTAIN));
}

// The floats between its probability and the largest, or else its id.
fn key_of(candidate: Candidate, bucketing: Bucketing) -> u32 {
    let key = select(bucketing.top - bitcast<u32>(candidate.probability), candidate.id, bucketing.top == 0u);
    return min(key, bucketing.width * BUCKETS - 1u);
}

fn bucket_of(candidate: Candidate, bucketing: Bucketing) -> u32 {
    return key_of(candidate, bucketing) / bucketing.width;
}

// The sums over the threads before this one, and over all. Every thread must call it.
fn prefix_sum(own: vec2u, thread: u32) -> Prefix {
    addends[thread] = own;
    workgroupBarrier();
    var before = vec2u();
    /* unroll */ for (var i = 0u; i < 15u; i++) { before += select(vec2u(), addends[(thread & ~15u) + i], i < thread % 16u); }
    if thread % 16u == 15u { sixteens[thread / 16u] = before + own; }
    workgroupBarrier();
    var total = vec2u();
    /* unroll */ for (var i = 0u; i < THREADS / 16u; i++) {
        before += select(vec2u(), sixteens[i], i < thread / 16u);
        total += sixteens[i];
    }
    return Prefix(before, total);
}

fn buckets_of(pick: u32, thread: u32) -> Buckets {
    var counts = vec4u();
    var masses = vec4u();
    /* unroll */ for (var i = 0u; i < 4u; i++) {
        counts[i] = atomicLoad(&histograms[pick * BUCKETS + 4u * thread + i].count);
        masses[i] = atomicLoad(&histograms[pick * BUCKETS + 4u * thread + i].mass);
    }
    return Buckets(counts, masses, prefix_sum(vec2(dot(counts, vec4(1u)), dot(masses, vec4(1u))), thread));
}
