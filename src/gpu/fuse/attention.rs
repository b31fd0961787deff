//! Fuses what leads to attention: the q, k and v matrices, their norms and RoPE.

use super::{Fuser, Output, Work};
use crate::{
    gpu::matrix::Order,
    graph::{Heads, Op, Pairing, Value},
};

impl Fuser<'_> {
    pub(super) fn qkv(&mut self, q: Value, k: Value, v: Value, heads: Heads) -> Option<Work> {
        let (turned, rope) = match (self.private(q, 1)?, self.private(k, 1)?) {
            (Op::Rope { x: q, rope }, Op::Rope { x: k, rope: same }) if rope == same && rope.head_size() == heads.size => {
                ([*q, *k], Some(rope.clone()))
            }
            _ => ([q, k], None),
        };
        let head_norm = |value| match *self.private(value, 1)? {
            Op::Norm { x, norm }
                if norm.bias.is_none() && self.graph[norm.gain].cols() == heads.size && heads.size.is_multiple_of(4) =>
            {
                Some((x, norm))
            }
            _ => None,
        };
        let (linears, norms) = match turned.map(head_norm) {
            [Some((q, query)), Some((k, key))] => ([q, k, v], Some([query, key])),
            _ => ([turned[0], turned[1], v], None),
        };
        let pairing = rope.as_ref().map_or(Pairing::Interleaved, |rope| rope.pairing);
        let (input, matrix) = self.linears(&linears, Order::Heads { size: heads.size, pairing })?;
        [q, k, turned[0], turned[1]].into_iter().for_each(|value| self.absorbed[value.0] = true);
        Some(Work::Project { input, matrix, change: None, output: Output::Heads { heads, norms, rope } })
    }
}
