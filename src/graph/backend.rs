//! The contract of a back end for inference: the trait, what it is asked for, and what it grants.

use super::{CacheType, Choice, PAGE, Pool, Step, Timing, Value, pages_for_window};
use anyhow::Result;

/// A graph that is loaded on a device. Steps run in the order that they are submitted.
pub trait Backend: Send {
    /// The device's name.
    fn device(&self) -> &str;

    /// The limits of a step. They never change, and may be lower than [`Settings`] asked for.
    fn capacity(&self) -> Capacity;

    /// Allocates the first `count` pages or states of a pool, and returns how many are allocated: fewer if the device is
    /// out of memory, but never fewer than before. The pool keeps its contents either way. An error means that the
    /// device has failed.
    fn reserve(&mut self, _pool: Pool, count: usize) -> Result<usize> {
        Ok(count)
    }

    /// Starts a step that is within [`Self::capacity`]. It need not wait for the step to finish.
    fn submit(&mut self, step: &Step) -> Result<()>;

    /// Waits for the oldest step that is not yet collected, and replaces `choices` with one for each of its picks.
    /// The [`Step::top`] likeliest tokens of each pick follow: the best first, and the lower id on a tie.
    fn collect(&mut self, choices: &mut Vec<Choice>) -> Result<()>;

    /// A value of the latest step as `[rows, width]`, or `None` if it was not kept. The logits always are.
    ///
    /// # Panics
    /// If the graph has no such value.
    fn read(&mut self, value: Value) -> Result<Option<Vec<f32>>>;

    /// The back end's memory use and dispatch counts. The call does not wait for the device.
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
    /// How much precision may be traded for speed.
    pub math: Math,
    /// The KV cache's type; by default 16 bits with fast math, and f32 with exact.
    pub cache: Option<CacheType>,
    /// The most tokens that a step will have.
    pub rows: usize,
    /// The most rows of a step that will get logits.
    pub picks: usize,
    /// The KV slots that the cache should have, one for each token. A back end grants fewer if they do not fit.
    pub slots: usize,
    /// The KV slots of the layers with a sliding window; by default, as many as `slots`.
    pub window_slots: usize,
    /// The slots for recurrent state, one for each sequence or snapshot; by default one for each page, up to 64.
    pub states: usize,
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
    pub(crate) fn cache_type(&self) -> CacheType {
        CacheType::or_default(self.cache, self.math)
    }

    /// Settings with the device's own memory budget, no values kept, and no profile.
    pub fn new(math: Math, rows: usize, picks: usize, slots: usize) -> Self {
        let (window_slots, states) = (slots, slots.div_ceil(PAGE).min(64));
        Self {
            math,
            cache: None,
            rows,
            picks,
            slots,
            window_slots,
            states,
            memory: None,
            keep_values: false,
            fuse: true,
            profile: false,
        }
    }
}

/// What a back end granted.
#[derive(Clone, Copy, Debug)]
pub struct Capacity {
    /// The most tokens in a step.
    pub rows: usize,
    /// The most rows of a step that get logits.
    pub picks: usize,
    /// Pages of the KV cache. A page gets its memory when it is first used, so use low numbers first.
    pub pages: usize,
    /// The longest sliding window of any layer, or 0.
    pub window: usize,
    /// Pages for the layers that have a window.
    pub window_pages: usize,
    /// Slots for recurrent state, or 0 if no layer has any.
    pub states: usize,
    /// A sequence of more tokens than this gets other RoPE frequencies at every position, and shares no step with shorter ones.
    pub short_context: usize,
    /// Steps that may be submitted and not yet collected.
    pub steps: usize,
    /// The most prefill rows that can share a step with decoding, and not delay it for long.
    pub mixed_prefill_rows: usize,
}

impl Capacity {
    /// The pages or states of a pool.
    pub fn of(&self, pool: Pool) -> usize {
        match pool {
            Pool::Pages => self.pages,
            Pool::WindowPages => self.window_pages,
            Pool::States => self.states,
        }
    }

    /// The most tokens in one sequence.
    pub fn context(&self) -> usize {
        let slides = self.window == 0 || self.window_pages >= pages_for_window(self.window);
        PAGE * if slides { self.pages } else { self.pages.min(self.window_pages) }
    }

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
    /// The most dispatches in one layer.
    pub layer_dispatches: usize,
}
