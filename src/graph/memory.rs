//! The memory that a graph needs, the memory that the machine has, and how many pages and states then fit.

use super::{Capacity, Graph, Heads, Op, PAGE, PerPool, Pool, Settings, Step, pages_for_window};
use anyhow::{Result, ensure};
use bytesize::ByteSize;

impl Heads {
    /// The bytes of one layer's keys and values for one token, with each head padded to a multiple of `align` elements.
    pub(crate) fn kv_slot_bytes(self, align: usize, element_bytes: usize) -> usize {
        2 * self.kv * self.size.next_multiple_of(align) * element_bytes
    }
}

impl Graph {
    /// The weights as they are stored. A GPU's own layout may take a little more.
    pub fn weight_bytes(&self) -> u64 {
        self.weights().iter().map(|weight| weight.tensor.size() as u64).sum()
    }

    /// The longest sliding window of any attention op, or 0.
    pub(crate) fn window(&self) -> usize {
        let windows =
            self.nodes.iter().filter_map(|node| if let Op::Attention { spec, .. } = node.op { spec.window } else { None });
        windows.max().map_or(0, usize::from)
    }
}

/// The bytes that a graph needs on a back end, known before any is allocated.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// The weights, in the back end's own layout.
    pub weights: u64,
    /// The activations of the largest step.
    pub activations: u64,
    /// One slot of each pool, in all layers: the keys and values of a token, or the state of a sequence.
    pub slot: PerPool<u64>,
}

impl Footprint {
    /// The budget of a device that uses system memory: 60% of it, since the machine would swap long before an allocation failed.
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

    /// The bytes in use once `step` has run.
    pub fn bytes_for(&self, step: &Step) -> u64 {
        self.weights
            + self.activations
            + Pool::ALL.iter().map(|&pool| self.slot[pool] * step.slots_needed(pool) as u64).sum::<u64>()
    }

    /// The pools that `settings` asks for, or as much of them as fits in `budget`, for a back end that runs one step at a time.
    pub fn capacity(&self, graph: &Graph, settings: &Settings, budget: u64, device: &str) -> Result<Capacity> {
        let [page, window_page, state] = Pool::ALL.map(|pool| self.slot[pool] * pool.slots() as u64);
        let (fixed, page, window) = (self.weights + self.activations, page.max(1), graph.window());
        let least = fixed + page + window_page + state;
        let [needed, allowed] = super::learner::told_apart([least, budget]);
        ensure!(
            least <= budget,
            "the model is too large for {device}: it needs {needed} ({} of weights), and the budget is {allowed}; \
             `Options::weights = q8` makes it smaller, and `Options::memory` sets the budget",
            ByteSize(self.weights),
        );
        let [pages, window_pages] = [settings.slots, settings.window_slots].map(|slots| slots.div_ceil(PAGE) as u64);
        // When memory is short, a long context would leave nothing for a batch, so the pools of fixed size get a share first.
        let share = |room: u64, parts: u64| room.saturating_sub(pages.saturating_mul(page)).max(room / parts);
        let states = share(budget - least, 4).checked_div(state).map_or(0, |fit| (fit + 1).min(settings.states.max(1) as u64));
        let room = budget - fixed - states * state;
        let window_pages = window_pages.min((share(room, 2) / window_page.max(1)).max(pages_for_window(window) as u64));
        let window_pages = if window == 0 { 0 } else { window_pages.min(room / (page + window_page)) };
        Ok(Capacity {
            rows: settings.rows,
            picks: settings.picks,
            pages: pages.min((room - window_pages * window_page) / page) as usize,
            window,
            window_pages: window_pages as usize,
            states: states as usize,
            short_context: graph.short_context(),
            steps: 1,
            mixed_prefill_rows: settings.rows,
        })
    }
}
