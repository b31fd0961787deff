//! The queries and the KV cache, which an epilogue writes and attention reads.

use super::{KernelSelector, Launch, Per, parts::Destination};
use crate::{
    gpu::{
        buffer::{Buffer, Contents, Weights},
        fuse::{
            Epilogue,
            attention::{HeadNorms, split_pairs},
        },
        shader::{Part, part},
    },
    graph::{AttentionSpec, CacheType, Heads, Op, Pool, RopeSpec, Value},
};

impl KernelSelector {
    /// The epilogue that applies RoPE and writes the queries and the cache of the attention op `value`.
    pub(super) fn with_heads_output(&self, launch: Launch, value: Value, heads: Heads, rope: Option<&RopeSpec>) -> Launch {
        let (launch, staged) = (self.with_cache(launch, value), self.cache_type(value) == CacheType::Q8);
        // No thread of an epilogue sees a whole head, which an 8-bit cache needs for its scale.
        match staged {
            true => launch.with(part!("attention/cache_f32")).bind("cache", self.staged_heads(value)),
            false => launch.with(self.cache_format(value)),
        }
        .set("STAGED", staged)
        .moves(Per::Count, 4 * heads.query * heads.size + self.slot_bytes(value))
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
        let HeadNorms { query, key, value_eps } = norms;
        let gains = [query].into_iter().chain(key).filter_map(|norm| norm.gain);
        self.with_output(self.launch("head norm", value), value, output)
            .with(part!("attention/head_norm"))
            .set("IN_HEADS", joined.width / heads.size)
            .set("OUT_HEADS", self.stored_heads(value))
            .set("QUERY_EPS", query.eps)
            .set("KEY_EPS", key.map_or(0.0, |norm| norm.eps))
            .set("VALUE_EPS", value_eps.unwrap_or(0.0))
            .set("NORMS_VALUES", value_eps.is_some())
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

    /// Rounds what the epilogue has staged, if the cache of the attention op `value` has 8 bits.
    pub(super) fn quantize_heads(&self, value: Value) -> Option<Launch> {
        (self.cache_type(value) == CacheType::Q8).then(|| {
            self.with_cache(self.launch("cache quantize", value), value)
                .with(part!("attention/quantize"))
                .set("OUT_HEADS", self.stored_heads(value))
                .bind("staged", self.staged_heads(value))
                .moves(Per::Count, 8 * self.stored_heads(value) * self.spec(value).heads.size)
                .groups(1, self.stored_heads(value))
        })
    }

    /// The step's keys and values, in f32.
    fn staged_heads(&self, value: Value) -> Buffer {
        self.temporary(value, "staged", self.spec(value).heads.kv_slot_bytes(4, 4))
    }

    /// For a kernel that reads the queries and the cache of the attention op `value`.
    pub(super) fn reading_cache(&self, launch: Launch, value: Value) -> Launch {
        let load =
            if self.cache_type(value) == CacheType::Q8 { part!("attention/load_q8") } else { part!("attention/load_quads") };
        self.with_cache(launch, value).with(self.cache_format(value)).with(load)
    }

    /// Binds the queries and the cache of the attention op `value`. In training the cache holds just the batch.
    fn with_cache(&self, launch: Launch, value: Value) -> Launch {
        let (spec, bytes) = (self.spec(value), self.slot_bytes(value));
        let (owner, slides) = (self.graph.cache_owner(value), self.training.is_none() && spec.pool() == Pool::WindowPages);
        let contents = if slides { Contents::WindowCache(owner) } else { Contents::Cache(owner) };
        let cache = match self.training {
            Some(_) => self.temporary(value, "cache", bytes),
            None => Buffer::KvSlots { contents, bytes: bytes as u64 },
        };
        with_heads(launch, spec)
            .set("WINDOW_PAGES", slides)
            .bind("queries", self.temporary(value, "queries", 4 * spec.heads.query * spec.heads.size.next_multiple_of(4)))
            .bind("cache", cache)
    }

    /// The parameters of the attention op `value`.
    pub(super) fn spec(&self, value: Value) -> AttentionSpec {
        let Op::Attention { spec, .. } = self.graph[value].op else { unreachable!("{value:?} is not attention") };
        spec
    }

    /// One token's keys and values, in the cache of the attention op `value`.
    pub(super) fn slot_bytes(&self, value: Value) -> usize {
        let heads = self.spec(value).heads;
        match self.cache_type(value) {
            CacheType::F32 => heads.kv_slot_bytes(4, 4),
            CacheType::F16 => heads.kv_slot_bytes(4, 2),
            CacheType::Q8 => heads.kv_slot_bytes(4, 1) + 2 * heads.kv * size_of::<f32>(),
        }
    }

    pub(super) fn cache_type(&self, value: Value) -> CacheType {
        self.graph.cache_type(value, self.cache)
    }

    fn cache_format(&self, value: Value) -> Part {
        match self.cache_type(value) {
            CacheType::F32 => part!("attention/cache_f32"),
            CacheType::F16 => part!("attention/cache_16"),
            CacheType::Q8 => part!("attention/cache_q8"),
        }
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
            .set("SHORT_CONTEXT", rope.and_then(|rope| rope.short.as_ref()).map_or(0, |(context, _)| *context))
            .set("ROPE_MAGNITUDE", rope.map_or(1.0, |rope| rope.magnitude))
            .set("TEMPERATURE_BETA", temperature.map_or(0.0, |temperature| temperature.beta))
            .set("TEMPERATURE_INTERVAL", temperature.map_or(1, |temperature| temperature.interval.get() as usize))
            .bind("rope_table", rope.map_or(Buffer::Unused, rope_table))
    }
}

/// Each position has the rotations of the usual frequencies, and then those of any short ones, each in whole quads.
fn rope_table(rope: &RopeSpec) -> Buffer {
    let sets = [&rope.frequencies].into_iter().chain(rope.short.iter().map(|(_, short)| short));
    let padded = sets.flat_map(|set| set.iter().chain(&[0.0]).take(set.len().next_multiple_of(2)));
    let bits = Vec::from_iter(padded.map(|frequency| frequency.to_bits()));
    Buffer::KvSlots { bytes: 8 * bits.len() as u64, contents: Contents::RopeTable(bits) }
}
