//! The queries and the KV cache, which an epilogue writes and attention reads.

use super::{Chooser, Launch, Per};
use crate::{
    gpu::{
        buffer::{Buffer, Contents},
        fuse::Output,
        shader::part,
    },
    graph::{Heads, Math, PAGE, Pairing, Rope, Value},
};

impl Chooser {
    /// The epilogue that applies RoPE and writes the queries and the cache of the attention op `value`.
    pub(super) fn with_heads_output(&self, launch: Launch, value: Value, heads: Heads, rope: Option<&Rope>) -> Launch {
        self.with_cache(launch, value, heads)
            .moves(Per::Count, 4 * heads.query * heads.size + self.cell_bytes(heads))
            .with(part!("output/heads"))
            .set("ROPE", rope.is_some())
            .bind("turns", rope.map_or(Buffer::Unused, turns))
    }

    pub(super) fn rope(&self, value: Value, x: Value, rope: &Rope) -> Launch {
        self.launch("rope", value)
            .with(part!("unfused/rope"))
            .set("WIDTH", self.graph[x].width)
            .set("HEAD_SIZE", rope.head_size())
            .set("HALF_SPLIT", rope.pairing == Pairing::HalfSplit)
            .bind("x", self.result(x))
            .bind("y", self.result(value))
            .bind("turns", turns(rope))
    }

    pub(super) fn stage(&self, value: Value, [q, k, v]: [Value; 3], heads: Heads) -> Launch {
        self.with_output(self.launch("cache write", value), value, &Output::Heads { heads, norms: None, rope: None })
            .with(part!("unfused/stage"))
            .bind("q", self.result(q))
            .bind("k", self.result(k))
            .bind("v", self.result(v))
    }

    /// The queries and the cache of the attention op `value`. In training the cache holds just the batch, in f32.
    pub(super) fn with_cache(&self, launch: Launch, value: Value, heads: Heads) -> Launch {
        let format = if self.narrows_cache() { part!("attention/cache_16") } else { part!("attention/cache_f32") };
        let (size, bytes) = (heads.size.next_multiple_of(4), self.cell_bytes(heads));
        let cache = match self.training {
            Some(_) => {
                Buffer::Temporary { owner: value, role: "cache".into(), bytes: (self.rows.next_multiple_of(PAGE) * bytes) as u64 }
            }
            None => Buffer::Cells { contents: Contents::Cache(value), bytes: bytes as u64 },
        };
        with_heads(launch, heads)
            .with(format)
            .bind("queries", self.temporary(value, "queries", 4 * heads.query * size))
            .bind("cache", cache)
    }

    /// One token's keys and values.
    pub(super) fn cell_bytes(&self, heads: Heads) -> usize {
        2 * heads.kv * heads.size.next_multiple_of(4) * if self.narrows_cache() { 2 } else { 4 }
    }

    fn narrows_cache(&self) -> bool {
        self.target.math == Math::Fast && self.training.is_none()
    }
}

pub fn with_heads(launch: Launch, heads: Heads) -> Launch {
    launch.with(part!("attention/heads")).set("QUERY_HEADS", heads.query).set("KV_HEADS", heads.kv).set("HEAD_SIZE", heads.size)
}

pub fn turns(rope: &Rope) -> Buffer {
    let contents = Contents::Turns(rope.frequencies.iter().map(|frequency| frequency.to_bits()).collect());
    Buffer::Cells { contents, bytes: 4 * rope.head_size().next_multiple_of(4) as u64 }
}
