//! The memory that a graph needs, the memory that the machine has, and how many pages of KV cache then fit.

use super::{Heads, PAGE};
use anyhow::{Result, ensure};
use bytesize::ByteSize;

impl Heads {
    /// The bytes of one layer's keys and values for one token, with each head padded to a multiple of `align` elements.
    pub(crate) fn kv_slot_bytes(self, align: usize, element_bytes: usize) -> usize {
        2 * self.kv * self.size.next_multiple_of(align) * element_bytes
    }
}

/// The bytes that a graph needs on a back end, known before any is allocated.
#[derive(Clone, Copy, Debug)]
pub struct Footprint {
    /// The weights, in the back end's own layout.
    pub weights: u64,
    /// The activations of the largest step.
    pub activations: u64,
    /// One KV slot: all that the cache holds for one token, in all layers.
    pub slot: u64,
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

    /// The number of pages for `slots` tokens, or as many as fit in `budget`.
    pub fn pages(&self, slots: usize, budget: u64, device: &str) -> Result<usize> {
        let (fixed, page) = (self.weights + self.activations, self.slot.max(1) * PAGE as u64);
        let [needed, allowed] = super::learner::told_apart([fixed + page, budget]);
        ensure!(
            fixed + page <= budget,
            "the model is too large for {device}: it needs {needed} ({} of weights), and the budget is {allowed}; \
             `Options::weights = q8` makes it smaller, and `Options::memory` sets the budget",
            ByteSize(self.weights),
        );
        Ok(slots.div_ceil(PAGE).min(((budget - fixed) / page) as usize))
    }
}
