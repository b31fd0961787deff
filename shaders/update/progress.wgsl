// What lasts between the kernels of an update, and from one update to the next.
#import common/step: real_at

override ARENAS: u32;
override PARTIALS: u32; // workgroups that share one arena's sum of squares

struct Progress {
    halted: u32, // a gradient was not finite; no later update applies, even those already in flight
    norm: f32,
    clipping: f32,
    squares: array<f32>, // [ARENAS, PARTIALS]
}

@group(0) @binding(1) var<storage, read_write> progress: Progress;

// The host writes the optimizer's settings into a separate table for the update.
struct Settings { lr: f32, beta1: f32, beta2: f32, mean_correction: f32, variance_correction: f32, eps: f32, decay: f32, clip: f32 }

fn settings() -> Settings {
    return Settings(real_at(0u), real_at(1u), real_at(2u), real_at(3u), real_at(4u), real_at(5u), real_at(6u), real_at(7u));
}
