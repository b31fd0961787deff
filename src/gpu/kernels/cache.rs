//! The queries and the KV cache, which an epilogue writes and attention reads.

use super::{KernelSelector, Launch, Per, parts::Destination};
use crate::{
    gpu::{
        buffer::{Buffer, Contents, Weights},
        fuse::{
            Epilogue,
            attention::{HeadNorms, split_pairs},
        },
        shader::part,
    },
    graph::{AttentionSpec, Heads, Math, Op, RopeSpec, Value},
};

impl KernelSelector {
    /// The epilogue that applies RoPE and writes the queries and the cache of the attention op `value`.
    pub(super) fn with_heads_output(&self, launch: Launch, value: Value, heads: Heads, rope: Option<&RopeSpec>) -> Launch {
        self.with_cache(launch, value, heads)
            .moves(Per::Count, 4 * heads.query * heads.size + self.slot_bytes(heads))
            .with(part!("output/heads"))
            .with_rope(rope)
    }

    pub(super) fn rope(&self, value: Value, x: Value, rope: &RopeSpec) -> Launch {
        self.launch("rope", value)
            .with(part!("unfused/rope"))
            .set("WIDTH", self.graph[x].width)
            .set("HEAD_SIZE", rope.head_size)
            .set("SPLIT_PAIRS", rope.split_pairs())
            .bind("x", self.result(x))
            .bind("y", self.result(value))
            .with_rope(Some(rope))
    }

    /// Norms the heads in `joined`, and hands them to `output`.
    pub(super) fn head_norm(&self, value: Value, joined: Destination, norms: HeadNorms, output: &Epilogue) -> Launch {
        let Epilogue::Heads { heads, rope, .. } = output else { unreachable!("only heads have norms") };
        let HeadNorms { query, key } = norms;
        let gains = [query].into_iter().chain(key).filter_map(|norm| norm.gain);
        self.with_output(self.launch("head norm", value), value, output)
            .with(part!("attention/head_norm"))
            .set("IN_HEADS", joined.width / heads.size)
            .set("OUT_HEADS", self.stored_heads(value))
            .set("QUERY_EPS", query.eps)
            .set("KEY_EPS", key.map_or(0.0, |norm| norm.eps))
            .set("VALUE_EPS", 0.0)
            .set("NORMS_VALUES", false)
            .set("GAIN_OFFSET", query.offset)
            .set("SPLIT_PAIRS", split_pairs(rope.as_ref()))
            .bind("x", joined.buffer)
            .bind("gains", self.weights(Weights::Vectors(gains.collect())))
            .groups(1, (self.stored_heads(value) * heads.size).div_ceil(4 * 64))
    }

    /// Whether the attention op `value` stores its keys and values. In training, no cache is shared.
    pub(super) fn owns_cache(&self, value: Value) -> bool {
        self.training.is_some() || self.graph.cache_owner(value) == value
    }

    /// How many heads of q, k and v the attention op `value` stores for each row.
    pub(super) fn stored_heads(&self, value: Value) -> usize {
        let heads = self.spec(value).heads;
        heads.query + if self.owns_cache(value) { 2 * heads.kv } else { 0 }
    }

    /// The queries and the cache of the attention op `value`. In training the cache holds just the batch, in f32.
    pub(super) fn with_cache(&self, launch: Launch, value: Value, heads: Heads) -> Launch {
        let format = if self.narrows_cache() { part!("attention/cache_16") } else { part!("attention/cache_f32") };
        let (size, bytes) = (heads.size.next_multiple_of(4), self.slot_bytes(heads));
        let cache = match self.training {
            Some(_) => self.temporary(value, "cache", bytes),
            None => Buffer::KvSlots { contents: Contents::Cache(self.graph.cache_owner(value)), bytes: bytes as u64 },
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

impl Launch {
    /// The constants and the table of a kernel that applies RoPE if the model has it.
    pub(super) fn with_rope(self, rope: Option<&RopeSpec>) -> Self {
        let temperature = rope.and_then(|rope| rope.temperature);
        self.set("ROPE_PAIRS", rope.map_or(0, |rope| rope.frequencies.len()))
            .set("ROPE_MAGNITUDE", rope.map_or(1.0, |rope| rope.magnitude))
            .set("TEMPERATURE_BETA", temperature.map_or(0.0, |temperature| temperature.beta))
            .set("TEMPERATURE_INTERVAL", temperature.map_or(1, |temperature| temperature.interval.get() as usize))
            .bind("rope_table", rope.map_or(Buffer::Unused, rope_table))
    }
}

fn rope_table(rope: &RopeSpec) -> Buffer {
    let contents = Contents::RopeTable(rope.frequencies.iter().map(|frequency| frequency.to_bits()).collect());
    Buffer::KvSlots { contents, bytes: 8 * rope.frequencies.len().next_multiple_of(2) as u64 }
}
