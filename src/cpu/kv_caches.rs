//! The KV caches of all of a graph's attention ops, in inference.

use super::{attention::Attention, cache::Cache, element::Element, interpreter::Interpreter, pool::Workers, simd::dispatch};
use crate::graph::{AttentionSpec, CacheType, Capacity, Graph, Heads, Op, PAGE, Pool, Settings, Step, Value};
use anyhow::Result;
use std::collections::BTreeMap;

pub struct KvCaches {
    /// Each cache is under the op that owns it.
    caches: BTreeMap<Value, (CacheType, Cache)>,
    /// The owner of each attention op's cache.
    owners: BTreeMap<Value, Value>,
    /// Working memory for one token's scores, which grows with the longest sequence.
    scores: Vec<[f32; PAGE]>,
}

/// A cache before it has memory.
pub struct CachePlan {
    owner: Value,
    heads: Heads,
    cache_type: CacheType,
    pub pool: Pool,
    /// The bytes of one token's keys and values.
    pub slot_bytes: usize,
}

impl CachePlan {
    pub fn all(graph: &Graph, settings: &Settings) -> Vec<Self> {
        let plan = |(owner, spec): (Value, AttentionSpec)| {
            let (heads, cache_type) = (spec.heads, graph.cache_type(owner, settings.cache_type()));
            let slot_bytes = match cache_type {
                CacheType::F32 => Cache::slot_bytes::<f32>(heads),
                CacheType::F16 => Cache::slot_bytes::<i16>(heads),
                CacheType::Q8 => Cache::slot_bytes::<i8>(heads),
            };
            Self { owner, heads, cache_type, pool: spec.pool(), slot_bytes }
        };
        attention_ops(graph).filter(|&(value, _)| graph.cache_owner(value) == value).map(plan).collect()
    }
}

pub fn attention_ops(graph: &Graph) -> impl Iterator<Item = (Value, AttentionSpec)> {
    graph.values().filter_map(|(value, node)| if let Op::Attention { spec, .. } = node.op { Some((value, spec)) } else { None })
}

impl KvCaches {
    pub fn new(graph: &Graph, plans: &[CachePlan], capacity: Capacity) -> Result<Self> {
        let caches = plans.iter().map(|&CachePlan { owner, heads, cache_type, pool, slot_bytes }| {
            Ok((owner, (cache_type, Cache::new(heads, capacity.of(pool), slot_bytes)?)))
        });
        let owners = attention_ops(graph).map(|(value, _)| (value, graph.cache_owner(value)));
        Ok(Self { caches: caches.collect::<Result<_>>()?, owners: owners.collect(), scores: Vec::new() })
    }

    /// The staging bytes that an attention op needs for its rotated queries and keys.
    pub fn staging_bytes(settings: &Settings, heads: Heads) -> usize {
        if settings.cache_type() == CacheType::Q8 { 4 * settings.rows * (heads.query + heads.kv) * heads.size } else { 0 }
    }

    /// Runs the attention op `value`.
    pub fn attend(&mut self, interpreter: &mut Interpreter, step: &Step, value: Value, y: &mut [f32]) {
        let Interpreter { nodes, values, weights, workers, staging, .. } = interpreter;
        let Op::Attention { q, k, v, spec } = nodes[value.0].op else { unreachable!("{value:?} is not attention") };
        let ([mut q, mut k, v], owner) = ([q, k, v].map(|x| values.get(x)), self.owners[&value]);
        let (cache_type, cache) = self.caches.get_mut(&owner).expect("the plan has each owner's cache");
        if *cache_type == CacheType::Q8 {
            let rotated = &mut staging.get_mut()[..q.len() + k.len()];
            rotated[..q.len()].copy_from_slice(q);
            rotated[q.len()..].copy_from_slice(k);
            hadamard(workers, rotated, spec.heads.size);
            (q, k) = rotated.split_at(q.len());
        }
        let attention = Attention { step, spec, q, sinks: spec.sinks.map(|sinks| weights.vector(sinks)) };
        let run = match cache_type {
            CacheType::F32 => store_and_attend::<f32>,
            CacheType::F16 => store_and_attend::<i16>,
            CacheType::Q8 => store_and_attend::<i8>,
        };
        run(&attention, (owner == value).then_some([k, v]), workers, cache, &mut self.scores, y);
    }
}

fn store_and_attend<N: Element>(
    attention: &Attention,
    new: Option<[&[f32]; 2]>,
    workers: &mut Workers,
    cache: &mut Cache,
    scores: &mut Vec<[f32; PAGE]>,
    y: &mut [f32],
) {
    if let Some([k, v]) = new {
        cache.store::<N>(workers, attention.step, attention.spec.pool(), k, v);
    }
    match attention.is_worth_splitting(workers.pool.threads()) {
        true => attention.run_split::<N>(workers, cache, scores, y),
        false => attention.run::<N>(workers, cache, y),
    }
}

/// Multiplies each head by an orthogonal Hadamard matrix, in blocks of the largest power of two that divides its `size`.
///
/// Dot products stay as they are, and a key's outlier is spread over its block, so that 8 bits round the rest more finely.
fn hadamard(Workers { level, pool }: &mut Workers, heads: &mut [f32], size: usize) {
    let levels = size.trailing_zeros();
    let scale = ((1 << levels) as f32).sqrt().recip();
    pool.tiles(heads, size, [128, size], |mut tile, _| {
        dispatch!(*level, _simd => for head in tile.rows() {
            let head = tile.row(head);
            for half in (0..levels).map(|level| 1 << level) {
                for (low, high) in head.chunks_exact_mut(2 * half).map(|block| block.split_at_mut(half)) {
                    low.iter_mut().zip(high).for_each(|(a, b)| (*a, *b) = (*a + *b, *a - *b));
                }
            }
            head.iter_mut().for_each(|x| *x *= scale);
        });
    });
}
