//! The buffer plan: what a graph needs on the GPU, with temporaries sharing memory when their lives do not overlap.

use super::{buffer::Buffer, kernels::Launch};
use crate::graph::{Footprint, Graph};
use std::collections::HashMap;

pub struct BufferPlan {
    /// Every buffer that some launch binds, in the order of first use.
    pub buffers: Vec<Buffer>,
    /// The size of each block of memory that temporaries take turns in.
    pub blocks: Vec<u64>,
    pub block_of: HashMap<Buffer, usize>,
}

impl BufferPlan {
    /// `stages` run in order, and each holds every launch that it may make. Without `share`, no block is used twice.
    pub fn new(stages: impl Iterator<Item = Vec<Launch>>, share: bool) -> Self {
        let (mut uses, mut last_use) = (Vec::new(), HashMap::new());
        for (stage, launches) in stages.enumerate() {
            for (_, buffer) in launches.into_iter().flat_map(|launch| launch.buffers) {
                let buffer = buffer.whole().clone();
                if last_use.insert(buffer.clone(), stage).is_none() {
                    uses.push((stage, buffer));
                }
            }
        }

        let (mut blocks, mut busy_until, mut block_of) = (Vec::<u64>::new(), Vec::new(), HashMap::new());
        for (stage, buffer) in &uses {
            let &Buffer::Temporary { bytes, .. } = buffer else { continue };
            let free = (0..blocks.len()).filter(|&block| share && busy_until[block] < *stage);
            // The block that has to grow least, and of those the smallest.
            let block = free.min_by_key(|&block| (bytes.saturating_sub(blocks[block]), blocks[block])).unwrap_or_else(|| {
                blocks.push(0);
                busy_until.push(0);
                blocks.len() - 1
            });
            blocks[block] = blocks[block].max(bytes);
            busy_until[block] = last_use[buffer];
            block_of.insert(buffer.clone(), block);
        }
        Self { buffers: uses.into_iter().map(|(_, buffer)| buffer).collect(), blocks, block_of }
    }

    pub fn footprint(&self, graph: &Graph) -> Footprint {
        let lasting = self.buffers.iter().map(|buffer| match buffer {
            Buffer::Weights(weights) => weights.bytes(graph),
            Buffer::Lasting { bytes, .. } => *bytes,
            _ => 0,
        });
        Footprint { weights: lasting.sum(), activations: self.blocks.iter().sum(), cell: self.cell_sizes().sum() }
    }

    /// The bytes for one cell, in each buffer that grows with the cache.
    pub fn cell_sizes(&self) -> impl Iterator<Item = u64> {
        self.buffers.iter().filter_map(|buffer| if let Buffer::Cells { bytes, .. } = *buffer { Some(bytes) } else { None })
    }
}
