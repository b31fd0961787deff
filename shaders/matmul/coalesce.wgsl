// A thread of matvec.wgsl multiplies neighbouring quads of x. If it read them itself, each read of a subgroup would touch
// a cache line for every lane. So four threads read each chunk together, and hand it over in workgroup memory.
#import common/reduce: THREADS
#import weights/*: LOAD_QUADS

override COALESCE: bool;

const HANDOVER_PITCH = THREADS + 2u; // the padding avoids bank conflicts

var<workgroup> handover: array<vec4f, select(1u, 4u * HANDOVER_PITCH, COALESCE)>; // [quad in a chunk, thread]

// The thread for which a thread does its read `q`.
fn owner_of(q: u32, thread: u32) -> u32 { return (q % 4u * THREADS + thread) / 4u; }

// The quad of that read, from the start of the pass.
fn quad_to_read(q: u32, thread: u32) -> u32 {
    if !COALESCE { return thread * LOAD_QUADS + q; }
    return owner_of(q, thread) * LOAD_QUADS + q / 4u * 4u + thread % 4u;
}

// Exchanges the quads that a thread has read for its own. `first` says that no thread has used `handover` yet.
fn own_quads(read: array<vec4f, LOAD_QUADS>, first: bool, thread: u32) -> array<vec4f, LOAD_QUADS> {
    var quads = read;
    /* unroll */ for (var c = 0u; c < select(0u, LOAD_QUADS / 4u, COALESCE); c++) {
        if c > 0u || !first { workgroupBarrier(); }
        /* unroll */ for (var q = 0u; q < 4u; q++) { handover[thread % 4u * HANDOVER_PITCH + owner_of(q, thread)] = quads[4u * c + q]; }
        workgroupBarrier();
        /* unroll */ for (var q = 0u; q < 4u; q++) { quads[4u * c + q] = handover[q * HANDOVER_PITCH + thread]; }
    }
    return quads;
}
