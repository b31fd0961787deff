// The norm of all gradients, and the factor that brings it within the limit. One workgroup.
#import common/quad: magnitude_bits
#import common/reduce: THREADS, workgroup_sum
#import common/subgroup_*: Thread
#import update/progress: ARENAS, PARTIALS, progress, settings

@compute @workgroup_size(THREADS)
fn main(thread: Thread) {
    var sum = 0.0;
    for (var i = thread.index; i < ARENAS * PARTIALS; i += THREADS) { sum += progress.squares[i]; }
    let squares = workgroup_sum(vec4(sum), thread);
    if thread.index != 0u { return; }
    progress.norm = sqrt(squares.x);
    progress.clipping = select(1.0, min(1.0, settings().clip / (progress.norm + 1e-6)), settings().clip > 0.0);
    if magnitude_bits(squares) >= 0x7f800000u { progress.halted = 1u; }
}
