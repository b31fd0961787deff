// Finds where a running count or mass passes a limit in the candidates' ranking, without sorting them.
// It is a radix select on the key (falling probability, id), a byte at a time, with a thread for each bucket.
const BY_COUNT = 0u;
const BY_MASS = 1u;

struct Bucket {
    byte: u32,
    member: u32,   // the id, if it holds one candidate
    before: vec2u, // the count and mass of all that rank higher
    own: vec2u,
}

var<workgroup> counts: array<atomic<u32>, THREADS>;
var<workgroup> masses: array<atomic<u32>, THREADS>;
var<workgroup> members: array<atomic<u32>, THREADS>;
var<workgroup> sixteens: array<vec2u, THREADS / 16u>;
var<workgroup> crossing: Bucket;

// Probabilities lie in [2⁻³¹, 1], so their bits differ from 1's in the low 28 only.
fn key_of(candidate: Candidate) -> vec2u {
    return vec2((0x3f800000u - bitcast<u32>(candidate.probability)) << 4u, candidate.id << countLeadingZeros(VOCAB));
}

fn contents(bucket: u32) -> vec2u {
    return vec2(atomicLoad(&counts[bucket]), atomicLoad(&masses[bucket]));
}

// `limit` must be less than the sum over all candidates.
fn first_past(pick: u32, ranked: bool, measure: u32, limit: u32, thread: u32) -> Bucket {
    let count = atomicLoad(&tallies[pick].count);
    var found = Bucket();
    var prefix = vec2u();
    var mask = vec2u();
    for (var digit = select(4u, 0u, ranked); digit < 8u && found.own[BY_COUNT] != 1u; digit++) {
        let shift = 24u - 8u * (digit % 4u);
        atomicStore(&counts[thread], 0u);
        atomicStore(&masses[thread], 0u);
        workgroupBarrier();
        for (var i = thread; i < count; i += THREADS) {
            let candidate = candidates[pick * VOCAB + i];
            let key = key_of(candidate);
            if any((key & mask) != prefix) { continue; }
            let bucket = (key[digit / 4u] >> shift) & 255u;
            atomicAdd(&counts[bucket], 1u);
            atomicAdd(&masses[bucket], mass_of(candidate.probability));
            atomicStore(&members[bucket], candidate.id);
        }
        workgroupBarrier();

        let own = contents(thread);
        var before = vec2u();
        for (var bucket = thread & ~15u; bucket < thread; bucket++) { before += contents(bucket); }
        if thread % 16u == 15u { sixteens[thread / 16u] = before + own; }
        workgroupBarrier();
        before += found.before;
        for (var i = 0u; i < thread / 16u; i++) { before += sixteens[i]; }
        if before[measure] <= limit && limit - before[measure] < own[measure] {
            crossing = Bucket(thread, atomicLoad(&members[thread]), before, own);
        }

        found = workgroupUniformLoad(&crossing);
        prefix[digit / 4u] |= found.byte << shift;
        mask[digit / 4u] |= 255u << shift;
    }
    return found;
}

fn mass_through(bucket: Bucket) -> u32 {
    return bucket.before[BY_MASS] + bucket.own[BY_MASS];
}
