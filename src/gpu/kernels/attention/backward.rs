//! Attention's gradients: delta, then dq, then dk with dv, then the sinks' terms.

use super::with_narrowing;
use crate::{
    gpu::{
        buffer::Buffer,
        fuse::attention::{Backward, Gradient},
        kernels::{KernelSelector, Launch, Per, cache::with_heads},
        shader::part,
    },
    graph::{Heads, Value},
};

impl KernelSelector {
    /// `value` is delta, which owns the temporaries.
    pub(super) fn attention_backward(&self, value: Value, backward: &Backward) -> Vec<Launch> {
        let [dq, dk, dv, sinks] = backward.gradients.each_ref().map(Option::as_ref);
        let mut outputs = vec![(false, [dq, None])];
        // Past this size, registers cannot hold both dk and dv.
        if backward.heads.size <= if self.attention_units().is_some() { 64 } else { 128 } {
            outputs.push((true, [dk, dv]));
        } else {
            outputs.extend([(true, [dk, None]), (true, [None, dv])]);
        }
        let wanted = outputs.into_iter().filter(|(_, gradients)| gradients.iter().any(Option::is_some));
        let gradients = wanted.map(|(key_tiles, gradients)| self.attention_gradients(value, backward, key_tiles, gradients));
        let sinks = sinks.map(|terms| self.sinks_gradient(value, backward, terms.value));
        [self.attention_delta(value, backward)].into_iter().chain(gradients).chain(sinks).collect()
    }

    fn sinks_gradient(&self, value: Value, &Backward { y, heads, .. }: &Backward, terms: Value) -> Launch {
        self.with_sinks(with_heads(self.launch("attention sinks grad", value), self.spec(y)), y)
            .with(part!("backward/attention_sinks"))
            .moves(Per::Count, 12 * heads.query)
            .bind("stats", self.stats(value, heads))
            .bind("terms", self.result(terms))
    }

    fn attention_delta(&self, value: Value, &Backward { y, dy, heads, .. }: &Backward) -> Launch {
        let narrows = self.attention_units().is_some();
        with_narrowing(self.launch("attention delta", value), self.spec(y), heads.query, 0)
            .with(part!("backward/attention_delta"))
            .set("NARROWS", narrows)
            .moves(Per::Count, if narrows { 10 } else { 8 } * heads.query * heads.size)
            .bind("dy", self.result(dy))
            .bind("y", self.result(y))
            .bind("lse", self.lse(y, heads))
            .bind("stats", self.stats(value, heads))
            .bind("halves", if narrows { self.f16_heads(value, heads.query, heads) } else { self.unwritten(value, "halves") })
            .bind("scales", if narrows { self.head_scales(y, heads) } else { self.unwritten(value, "scales") })
    }

    /// `dqk` is dk if the tiles are of keys, and otherwise dq.
    fn attention_gradients(
        &self,
        value: Value,
        backward: &Backward,
        key_tiles: bool,
        [dqk, dv]: [Option<&Gradient>; 2],
    ) -> Launch {
        let &Backward { y, dy, heads, split_pairs, .. } = backward;
        let names = [dqk.map(|_| if key_tiles { "dk" } else { "dq" }), dv.map(|_| "dv")];
        let name = format!("attention {}", Vec::from_iter(names.into_iter().flatten()).join(" "));
        let products = 1 + 2 * usize::from(dqk.is_some()) + usize::from(dv.is_some());
        let launch = self.over_tiles(&name, y, heads, key_tiles, products);
        let launch = match self.attention_units() {
            // AMD's cards, which have 64 lanes, take 16 registers for an input matrix where NVIDIA's take 4.
            Some(units) => launch
                .with(part!("backward/attention_coop"))
                .set("RELOADS_DP", units.lanes == 64 && heads.size > 64)
                .bind("dy", self.f16_heads(value, heads.query, heads)),
            None => launch.with(part!("backward/attention")).bind("dy", self.result(dy)),
        };
        let rope = dqk.and_then(|gradient| gradient.rope.as_ref());
        let output =
            |gradient: Option<&Gradient>| gradient.map_or(self.unwritten(value, "gradient"), |found| self.result(found.value));
        launch
            .set("WITH_DQK", dqk.is_some())
            .set("WITH_DV", dv.is_some())
            .set("SPLIT_PAIRS", split_pairs)
            .bind("stats", self.stats(value, heads))
            .bind("dqk", output(dqk))
            .bind("dv", output(dv))
            .with_rope(rope)
    }

    /// The log-sum-exp and delta of each head.
    fn stats(&self, owner: Value, heads: Heads) -> Buffer {
        self.temporary(owner, "stats", 8 * heads.query)
    }

    /// Stands in for an output that a kernel's constants turn off. [`Buffer::Unused`] cannot, since it is bound to be read.
    fn unwritten(&self, owner: Value, role: &str) -> Buffer {
        self.temporary(owner, role, 0)
    }
}
