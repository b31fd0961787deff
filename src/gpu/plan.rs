//! The buffer plan: what a graph needs on the GPU, with temporaries sharing memory when their lives do not overlap.

use super::{buffer::Buffer, kernels::Launch};
use crate::graph::{Footprint, Graph, PerPool, Pool};
use std::{cmp::Reverse, collections::HashMap, ops::RangeInclusive};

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

        // The largest go first, so that no block has to grow, and a small buffer with a long life holds no large one.
        let mut temporaries = Vec::from_iter(uses.iter().filter_map(|(stage, buffer)| match *buffer {
            Buffer::Temporary { bytes, .. } => Some((bytes, *stage..=last_use[buffer], buffer)),
            _ => None,
        }));
        temporaries.sort_by_key(|&(bytes, ..)| Reverse(bytes));
        let (mut blocks, mut lives, mut block_of) = (Vec::new(), Vec::<Vec<RangeInclusive<usize>>>::new(), HashMap::new());
        for (bytes, life, buffer) in temporaries {
            let apart = |other: &RangeInclusive<usize>| other.end() < life.start() || life.end() < other.start();
            let block = lives.iter().rposition(|others| share && others.iter().all(apart)).unwrap_or_else(|| {
                blocks.push(bytes);
                lives.push(Vec::new());
                blocks.len() - 1
            });
            lives[block].push(life);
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
        let slot = PerPool::from_fn(|pool| self.slot_sizes(pool).sum());
        Footprint { weights: lasting.sum(), activations: self.blocks.iter().sum(), slot }
    }

    /// The bytes for one slot, in each buffer that grows with `pool`.
    pub fn slot_sizes(&self, pool: Pool) -> impl Iterator<Item = u64> {
        self.buffers.iter().filter_map(move |buffer| match buffer {
            Buffer::KvSlots { contents, bytes } if contents.pool() == pool => Some(*bytes),
            _ => None,
        })
    }
}
