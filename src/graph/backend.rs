//! What every back end offers, and how it plans its memory.

use super::{Choice, PAGE, Step, Value};
use anyhow::{Result, ensure};
use bytesize::ByteSize;
use std::time::{Duration, Instant};

/// A graph that is loaded on a device. Steps run in the order that they are submitted.
pub trait Backend: Send {
    /// The device, in words.
    fn device(&self) -> &str;

    /// It never changes, and may be less than [`Settings`] asked for.
    fn capacity(&self) -> Capacity;

    /// Takes the memory for the cache's first `pages` pages, and returns how many pages have theirs: fewer if the device
    /// has no more to give, but never fewer than before. The cache keeps its contents either way. An error means that the
    /// device has failed.
    fn reserve(&mut self, pages: usize) -> Result<usize> {
        Ok(pages)
    }

    /// Starts a step that is within [`Self::capacity`]. It need not wait for the step to finish.
    fn submit(&mut self, step: &Step) -> Result<()>;

    /// Waits for the oldest step that is not yet collected, and replaces `choices` with one for each of its picks.
    /// After those come the [`Step::top`] likeliest tokens of each pick: the best first, and the lower id on a tie.
    fn collect(&mut self, choices: &mut Vec<Choice>) -> Result<()>;

    /// A value of the latest step as `[rows, width]`, or `None` if it was not kept. The logits always are.
    ///
    /// # Panics
    /// If the graph has no such value.
    fn read(&mut self, value: Value) -> Result<Option<Vec<f32>>>;

    /// Its memory and dispatches. It does not wait for the device.
    fn stats(&self) -> Stats;

    /// What [`Settings::profile`] has gathered since the last call.
    fn take_timings(&mut self) -> Vec<Timing>;
}

/// How much precision may be traded for speed. Sums are f32 either way.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
#[cfg_attr(feature = "cli", derive(clap::ValueEnum))]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Math {
    /// 16-bit activations and a 16-bit KV cache, wherever each is faster
    #[default]
    Fast,
    /// f32 throughout
    Exact,
}

/// What a back end is asked for when it loads a graph.
#[derive(Clone, Debug)]
pub struct Settings {
    /// Also decides the cache's type.
    pub math: Math,
    /// The most rows that a step will have.
    pub rows: usize,
    /// The most picks that a step will have.
    pub picks: usize,
    /// Tokens that the cache should hold. A back end grants fewer if they do not fit.
    pub cells: usize,
    /// Bytes that the back end may use; by default, what the device has.
    pub memory: Option<u64>,
    /// Keep intermediate values for [`Backend::read`]: all of them, unless `fuse` is on too.
    pub keep_values: bool,
    /// Let a GPU run several ops as one kernel. The values between them then never exist.
    pub fuse: bool,
    /// Time every kernel.
    pub profile: bool,
}

impl Settings {
    /// With the device's own budget, and nothing kept or timed.
    pub fn new(math: Math, rows: usize, picks: usize, cells: usize) -> Self {
        Self { math, rows, picks, cells, memory: None, keep_values: false, fuse: true, profile: false }
    }
}

/// What a back end granted.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The most tokens in a step.
    pub rows: usize,
    /// The most rows of a step that get logits.
    pub picks: usize,
    /// Cache pages. Their memory is taken when a step first names them, so use low numbers first.
    pub pages: usize,
    /// Steps that may be submitted and not yet collected.
    pub steps: usize,
    /// Rows of prompts that can join a step of decoding, and not hold it up for long.
    pub joining_rows: usize,
}

impl Capacity {
    /// The longest [`Step::pages`]. A page that is shared is listed by each span that reads it.
    pub fn listed_pages(&self) -> usize {
        self.pages.saturating_mul(self.picks).min(1 << 18).max(self.pages)
    }
}

/// What a back end holds, and what its latest step took.
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    /// Bytes held for weights, activations and cache. They never shrink.
    pub bytes: u64,
    /// Buffers created on the device so far.
    pub allocations: u64,
    /// GPU dispatches, or CPU ops, in the latest step.
    pub dispatches: usize,
    /// The most of those in one layer.
    pub layer_dispatches: usize,
}

/// One span of a profile.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The kernel, or what the host was doing.
    pub name: String,
    /// Who spent the time.
    pub lane: Lane,
    /// On the host's clock, for both lanes.
    pub start: Instant,
    /// Wall time.
    pub duration: Duration,
    /// The work that it had to do, to set against `Peaks`.
    pub cost: Cost,
}

/// The least that a kernel has to do. Zero is what nobody has counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Each operand read once, and each result written once.
    pub bytes: u64,
    /// Two for each multiplication in a matrix product or in attention.
    pub flops: u64,
}

/// The most that a device was seen to do in a second.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Peaks {
    /// Reading far more than its caches hold.
    pub gb_s: f64,
    /// Multiplying and adding f32 in registers.
    pub tflop_s: f64,
    /// The same on f16 matrices, if it has the units.
    pub matrix_tflop_s: Option<f64>,
}

impl Peaks {
    /// The most rounds a second that `run` reaches. It gets enough of them to dwarf the cost of starting.
    pub(crate) fn rate(mut run: impl FnMut(usize) -> Result<()>) -> Result<f64> {
        let (mut rounds, mut rates) = (1, Vec::new());
        run(rounds)?;
        while rates.len() < 4 {
            let start = Instant::now();
            run(rounds)?;
            match start.elapsed() {
                time if time < Duration::from_millis(20) => rounds *= 2,
                time => rates.push(rounds as f64 / time.as_secs_f64()),
            }
        }
        Ok(rates.into_iter().fold(0.0, f64::max))
    }
}

/// A row of a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Recording and waiting.
    Host,
    /// The kernels themselves, on either back end.
    Device,
}

/// The bytes that a graph needs on a back end, known before any is allocated.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// In the back end's own layout.
    pub weights: u64,
    /// For the largest step.
    pub activations: u64,
    /// Cache bytes for one token.
    pub cell: u64,
}

impl Footprint {
    /// The budget of a device whose memory is the machine's: it would swap long before an allocation failed.
    pub fn shared_budget() -> u64 {
        let memory = sysinfo::System::new().ok().map(|mut system| {
            system.refresh_memory();
            system.cgroup_limits().map_or(system.total_memory(), |limits| limits.total_memory)
        });
        // `ulimit` counts memory that is only reserved, as most of a long context's cache is.
        #[cfg(unix)]
        let memory = [rlimit::Resource::DATA, rlimit::Resource::AS].iter().flat_map(|cap| cap.get_soft()).chain(memory).min();
        // Where the size of memory is unknown, nothing is refused.
        memory.unwrap_or(u64::MAX) / 10 * 6
    }

    /// The pages for `cells` tokens, or as many as fit in `budget`.
    pub fn pages(&self, cells: usize, budget: u64, device: &str) -> Result<usize> {
        let (fixed, page) = (self.weights + self.activations, self.cell.max(1) * PAGE as u64);
        let [needed, allowed] = super::learner::told_apart([fixed + page, budget]);
        ensure!(
            fixed + page <= budget,
            "the model is too large for {device}: it needs {needed} ({} of weights), and the budget is {allowed}; \
             `Options::weights = q8` makes it smaller, and `Options::memory` sets the budget",
            ByteSize(self.weights),
        );
        Ok(cells.div_ceil(PAGE).min(((budget - fixed) / page) as usize))
    }
}
