//! The KV caches of all of a graph's attention ops, in inference.

use super::{attention::Attention, cache::Cache, element::Element, interpreter::Interpreter};
use crate::graph::{Graph, Heads, Math, Op, Settings, Step, Value};
use anyhow::Result;
use std::collections::BTreeMap;

pub struct KvCaches {
    /// Each cache is under the op that owns it.
    caches: BTreeMap<Value, Cache>,
    /// The owner of each attention op's cache.
    owners: BTreeMap<Value, Value>,
}

/// A cache before it has memory.
pub struct CachePlan {
    owner: Value,
    heads: Heads,
    /// The bytes of one token's keys and values.
    pub slot_bytes: usize,
}

impl CachePlan {
    pub fn all(graph: &Graph, settings: &Settings) -> Vec<Self> {
        let plan = |(owner, heads)| {
            let slot_bytes = match settings.math {
                Math::Fast => Cache::slot_bytes::<i16>(heads),
                Math::Exact => Cache::slot_bytes::<f32>(heads),
            };
            Self { owner, heads, slot_bytes }
        };
        attention_ops(graph).filter(|&(value, _)| graph.cache_owner(value) == value).map(plan).collect()
    }
}

pub fn attention_ops(graph: &Graph) -> impl Iterator<Item = (Value, Heads)> {
    graph
        .values()
        .filter_map(|(value, node)| if let Op::Attention { spec, .. } = node.op { Some((value, spec.heads)) } else { None })
}

impl KvCaches {
    pub fn new(graph: &Graph, plans: &[CachePlan], pages: usize) -> Result<Self> {
        let caches = plans.iter().map(|plan| Ok((plan.owner, Cache::new(plan.heads, pages, plan.slot_bytes)?)));
        let owners = attention_ops(graph).map(|(value, _)| (value, graph.cache_owner(value)));
        Ok(Self { caches: caches.collect::<Result<_>>()?, owners: owners.collect() })
    }

    /// Runs the attention op `value`.
    pub fn attend(&mut self, interpreter: &mut Interpreter, step: &Step, value: Value, y: &mut [f32]) {
        match interpreter.settings.math {
            Math::Fast => self.attend_in::<i16>(interpreter, step, value, y),
            Math::Exact => self.attend_in::<f32>(interpreter, step, value, y),
        }
    }

    fn attend_in<N: Element>(&mut self, interpreter: &mut Interpreter, step: &Step, value: Value, y: &mut [f32]) {
        let Interpreter { nodes, values, weights, workers, .. } = interpreter;
        let Op::Attention { q, k, v, spec } = nodes[value.0].op else { unreachable!("{value:?} is not attention") };
        let ([q, k, v], owner) = ([q, k, v].map(|x| values.get(x)), self.owners[&value]);
        let cache = self.caches.get_mut(&owner).expect("the plan has each owner's cache");
        if owner == value {
            cache.store::<N>(workers, step, k, v);
        }
        Attention { step, spec, q, sinks: spec.sinks.map(|sinks| weights.vector(sinks)) }.run::<N>(workers, cache, y);
    }
}
