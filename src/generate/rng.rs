//! llama2.c's random number generator (xorshift*), so that a seed gives the same text as it does there.

#[derive(Clone, Copy, Debug)]
pub struct Xorshift {
    state: u64,
}

impl Xorshift {
    /// The generator would stay at zero, so that seed stands for a fresh one each time.
    pub fn new(seed: u64) -> Self {
        Self { state: if seed == 0 { fastrand::u64(1..) } else { seed } }
    }

    /// Returns a uniform random number in `[0, 1)`.
    pub fn next_uniform(&mut self) -> f32 {
        self.state ^= self.state >> 12;
        self.state ^= self.state << 25;
        self.state ^= self.state >> 27;
        (self.state.wrapping_mul(0x2545_F491_4F6C_DD1D) >> 40) as f32 / (1 << 24) as f32
    }

    /// Returns the number that will follow `skipped` others, without advancing the generator.
    pub fn peek(mut self, skipped: usize) -> f32 {
        for _ in 0..skipped {
            self.next_uniform();
        }
        self.next_uniform()
    }
}
