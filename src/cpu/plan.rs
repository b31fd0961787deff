//! The memory that a graph needs, worked out before any is taken.

use super::{
    attention::Attention,
    experts,
    kv_caches::{CachePlan, KvCaches},
    linear::Linear,
    products::siblings,
    recurrent,
    rope::RopeTables,
    sample,
    token_history::TokenHistory,
};
use crate::graph::{Footprint, Graph, Lora, Node, Op, PerPool, Pool, Rows, Settings, Value};
use std::collections::HashMap;

/// Sizes are in bytes.
pub struct Plan {
    /// The buffer that each value is written to.
    pub buffer_of: Vec<usize>,
    pub buffers: Vec<usize>,
    pub caches: Vec<CachePlan>,
    pub staging: usize,
    pub lora: usize,
    rope_tables: usize,
}

impl Plan {
    pub fn new(graph: &Graph, settings: &Settings) -> Self {
        let mut last_use: Vec<_> = graph.values().map(|(value, _)| Value(siblings(graph.nodes(), value).end - 1)).collect();
        for (value, node) in graph.values() {
            node.op.inputs().into_iter().for_each(|input| last_use[input.0] = value);
        }
        let mut plan = Self {
            buffer_of: Vec::new(),
            buffers: Vec::new(),
            caches: CachePlan::all(graph, settings),
            staging: experts::staging_bytes(graph, settings.rows),
            lora: 0,
            rope_tables: RopeTables::bytes(graph, settings.rows),
        };
        let mut free = HashMap::<usize, Vec<usize>>::new();
        for (value, node) in graph.values() {
            let rows = max_rows(node, settings);
            let bytes = 4 * rows * node.width;
            let index = free.entry(bytes).or_default().pop().unwrap_or_else(|| {
                plan.buffers.push(bytes);
                plan.buffers.len() - 1
            });
            plan.buffer_of.push(index);
            // A value that nothing reads frees its buffer once its siblings have theirs.
            let mut inputs = [node.op.inputs(), siblings(graph.nodes(), value).map(Value).collect()].concat();
            inputs.sort();
            inputs.dedup();
            for spent in inputs.into_iter().filter(|input| !settings.keep_values && last_use[input.0] == value) {
                let index = plan.buffer_of[spent.0];
                free.entry(plan.buffers[index]).or_default().push(index);
            }
            match node.op {
                Op::Linear { x, lora, .. } => {
                    let inputs = siblings(graph.nodes(), value).len();
                    plan.staging = plan.staging.max(inputs * Linear::staging_bytes(rows, widest_input(graph, x, lora)));
                    plan.lora = plan.lora.max(lora.map_or(0, |lora| bytes + 4 * rows * graph[lora.a].rows()));
                }
                Op::Attention { spec, .. } => plan.staging = plan.staging.max(KvCaches::staging_bytes(settings, spec.heads)),
                _ => {}
            }
        }
        plan
    }

    /// The scratch bytes that each thread needs, with a KV cache of `slots` tokens.
    pub fn scratch(graph: &Graph, slots: usize) -> usize {
        let ops = graph.nodes().iter().map(|node| match node.op {
            Op::Linear { x, lora, .. } => Linear::scratch_bytes(widest_input(graph, x, lora)),
            Op::Attention { spec, .. } => Attention::scratch_bytes(spec.heads, slots),
            Op::Recurrent(op) => recurrent::scratch_bytes(op, slots),
            _ => 0,
        });
        ops.fold(sample::scratch_bytes(graph[graph.logits()].width), usize::max).max(experts::scratch_bytes(graph))
    }

    /// The total, without the KV caches and the threads' scratch memory.
    pub fn bytes(&self) -> usize {
        self.buffers.iter().sum::<usize>() + self.staging + self.lora + self.rope_tables
    }

    pub fn footprint(&self, graph: &Graph, threads: usize) -> Footprint {
        let activations = self.bytes() + threads * Self::scratch(graph, 0);
        Footprint {
            weights: graph.weight_bytes(),
            activations: activations as u64,
            slot: PerPool::from_fn(|pool| {
                let caches = self.caches.iter().filter(|cache| cache.pool == pool).map(|cache| cache.slot_bytes);
                let besides = match pool {
                    Pool::Pages => TokenHistory::SLOT_BYTES,
                    Pool::WindowPages => 0,
                    Pool::States => recurrent::States::slot_bytes(graph),
                };
                (caches.sum::<usize>() + besides) as u64
            }),
        }
    }
}

fn max_rows(node: &Node, settings: &Settings) -> usize {
    match node.rows {
        Rows::Tokens | Rows::Routed(_) => settings.rows * node.rows.per_token(),
        Rows::Picks => settings.picks,
    }
}

/// A LoRA's rank may be more than the width of the linear op's own input.
fn widest_input(graph: &Graph, x: Value, lora: Option<Lora>) -> usize {
    graph[x].width.max(lora.map_or(0, |lora| graph[lora.a].rows()))
}
