//! Attention for the rows that no tile covers: a workgroup for each row, split of its keys, and head or group of heads.

use super::with_window;
use crate::{
    gpu::{
        buffer::Buffer,
        kernels::{KernelSelector, Launch, Per, cache::with_heads},
        shader::part,
        table::{Count, KEY_BLOCK, MAX_PARTIALS},
    },
    graph::{AttentionSpec, CacheType, Heads, Value},
};

/// The bytes of a block's keys that a thread holds in registers. It holds as many of its values.
const THREAD_BYTES: usize = 128;
/// The most threads in a workgroup that every device allows.
const MAX_THREADS: usize = 256;

impl KernelSelector {
    /// A step runs one of the launches that read the cache, and the merge if its keys are split.
    pub(super) fn attend_rows(&self, value: Value, heads: Heads) -> Vec<Launch> {
        let bytes = (4 * MAX_PARTIALS * heads.query * (heads.size + 2)) as u64;
        let partials = Buffer::Temporary { owner: value, role: "partials".into(), bytes };
        // While the GPU has cores to spare, a head gains more from its own workgroup than from sharing its group's reads.
        let max_splits = max_splits(self.spec(value));
        let splits = |above, up_to| Count::Splits { most: max_splits, above, up_to };
        let few = if heads.group() == 1 { 0 } else { self.target.tiling.attention_groups / heads.query };
        let apart = (few > 0).then(|| self.attend_splits(value, heads, splits(0, few), heads.group()));
        // A thread loads one quad of the queries, and a quad has a lane for each of four heads.
        let bundles = heads.group().div_ceil(if heads.size <= MAX_THREADS { 4 } else { 2 });
        let shared = self.attend_splits(value, heads, splits(few, usize::MAX), bundles);
        let pieces = heads.size.div_ceil(MAX_THREADS);
        let merge = with_heads(self.start("attention merge", Count::SplitRows), self.spec(value))
            .with(part!("attention/merge"))
            .set("PIECES", pieces)
            .groups(1, heads.query * pieces);
        let launches = apart.into_iter().chain([shared]).chain((max_splits > 1).then_some(merge));
        launches
            .map(|launch| launch.set("MAX_SPLITS", max_splits).bind("partials", partials.clone()).bind("y", self.result(value)))
            .collect()
    }

    /// With `bundles` workgroups for the query heads that share a key head.
    fn attend_splits(&self, value: Value, heads: Heads, count: Count, bundles: usize) -> Launch {
        // In registers, an 8-bit quad and its scale are as large as a 16-bit quad.
        let quad_bytes = if self.cache_type(value) == CacheType::F32 { 16 } else { 8 };
        let parts = (heads.size.div_ceil(4) * quad_bytes).div_ceil(THREAD_BYTES).next_power_of_two();
        let launch = self.with_sinks(with_window(self.start("attention", count), self.spec(value)), value);
        self.reading_cache(launch, value)
            .with(part!("attention/row"))
            .set("THREADS", KEY_BLOCK * parts.min(2))
            .set("PARTS", parts)
            .set("HEADS", heads.group().div_ceil(bundles))
            .groups(1, heads.kv * bundles)
            .work(0, 2 * heads.query * heads.size)
            .moves(Per::Pair, self.slot_bytes(value))
    }
}

/// Up to two blocks of keys cost less than the dispatch that would merge their splits.
fn max_splits(spec: AttentionSpec) -> usize {
    if spec.max_keys() <= 2 * KEY_BLOCK { 1 } else { spec.max_keys().div_ceil(KEY_BLOCK).min(MAX_PARTIALS) }
}
