//! The queries and the KV cache, which an epilogue writes and attention reads.

use super::{KernelSelector, Launch, Per, parts::Destination};
use crate::{
    gpu::{
        buffer::{Buffer, Contents, Weights},
        fuse::Epilogue,
        shader::part,
    },
    graph::{AttentionSpec, Heads, Math, Norm, Op, Pairing, Rope, Value},
};

impl KernelSelector {
    /// The epilogue that applies RoPE and writes the queries and the cache of the attention op `value`.
    pub(super) fn with_heads_output(&self, launch: Launch, value: Value, heads: Heads, rope: Option<&Rope>) -> Launch {
        self.with_cache(launch, value, heads)
            .moves(Per::Count, 4 * heads.query * heads.size + self.slot_bytes(heads))
            .with(part!("output/heads"))
            .with_rope(rope)
    }

    pub(super) fn rope(&self, value: Value, x: Value, rope: &Rope) -> Launch {
        self.launch("rope", value)
            .with(part!("unfused/rope"))
            .set("WIDTH", self.graph[x].width)
            .set("HEAD_SIZE", rope.head_size())
            .set("HALF_SPLIT", rope.pairing == Pairing::HalfSplit)
            .bind("x", self.result(x))
            .bind("y", self.result(value))
            .bind("rope_table", rope_table(rope))
    }

    /// Norms the query and key heads in `joined`, and hands all heads to `output`.
    pub(super) fn head_norm(&self, value: Value, joined: Destination, [query, key]: [Norm; 2], output: &Epilogue) -> Launch {
        self.with_output(self.launch("head norm", value), value, output)
            .with(part!("attention/head_norm"))
            .set("QUERY_EPS", query.eps)
            .set("KEY_EPS", key.eps)
            .set("HALF_SPLIT", matches!(output, Epilogue::Heads { rope: Some(rope), .. } if rope.pairing == Pairing::HalfSplit))
            .bind("x", joined.buffer)
            .bind("gains", self.weights(Weights::Vectors(vec![query.gain, key.gain])))
            .groups(1, joined.width.div_ceil(4 * 64))
    }

    /// The queries and the cache of the attention op `value`. In training the cache holds just the batch, in f32.
    pub(super) fn with_cache(&self, launch: Launch, value: Value, heads: Heads) -> Launch {
        let format = if self.narrows_cache() { part!("attention/cache_16") } else { part!("attention/cache_f32") };
        let (size, bytes) = (heads.size.next_multiple_of(4), self.slot_bytes(heads));
        let cache = match self.training {
            Some(_) => self.temporary(value, "cache", bytes),
            None => Buffer::KvSlots { contents: Contents::Cache(value), bytes: bytes as u64 },
        };
        with_heads(launch, self.spec(value))
            .with(format)
            .bind("queries", self.temporary(value, "queries", 4 * heads.query * size))
            .bind("cache", cache)
    }

    /// The parameters of the attention op `value`.
    pub(super) fn spec(&self, value: Value) -> AttentionSpec {
        let Op::Attention { spec, .. } = self.graph[value].op else { unreachable!("{value:?} is not attention") };
        spec
    }

    /// One token's keys and values.
    pub(super) fn slot_bytes(&self, heads: Heads) -> usize {
        heads.kv_slot_bytes(4, if self.narrows_cache() { 2 } else { 4 })
    }

    fn narrows_cache(&self) -> bool {
        self.target.math == Math::Fast && self.training.is_none()
    }
}

pub fn with_heads(launch: Launch, AttentionSpec { heads, scale, .. }: AttentionSpec) -> Launch {
    launch.set("QUERY_HEADS", heads.query).set("KV_HEADS", heads.kv).set("HEAD_SIZE", heads.size).set("SCALE", scale)
}

/// `pairing` is that of the graph's q and k, where RoPE is fused.
pub fn with_tensors(launch: Launch, pairing: Pairing) -> Launch {
    launch.set("HALF_SPLIT", pairing == Pairing::HalfSplit)
}

impl Launch {
    /// The constant and the table of a kernel that applies RoPE if the model has it.
    pub(super) fn with_rope(self, rope: Option<&Rope>) -> Self {
        self.set("ROPE", rope.is_some()).bind("rope_table", rope.map_or(Buffer::Unused, rope_table))
    }
}

fn rope_table(rope: &Rope) -> Buffer {
    let contents = Contents::RopeTable(rope.frequencies.iter().map(|frequency| frequency.to_bits()).collect());
    Buffer::KvSlots { contents, bytes: 4 * rope.head_size().next_multiple_of(4) as u64 }
}
