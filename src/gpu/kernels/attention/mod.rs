//! Flash attention. Prefill and training take tiles of rows, on the matrix units or in f32.

mod backward;
mod decode;

use super::{KernelSelector, Launch, Per, Target, cache::with_heads, tiled::with_matrix_units};
use crate::{
    gpu::{
        Variant,
        adapter::MatrixUnits,
        buffer::{Buffer, Weights},
        fuse::attention::{Attention, split_pairs},
        shader::part,
        table::{Count, SHORTEST_TILED},
    },
    graph::{AttentionSpec, Graph, Heads, Op, RopeSpec, Value},
};

/// The widest head whose sums the kernels can keep in registers.
pub const LARGEST_HEAD: usize = 512;
/// The widest head for which a block's keys and values fit in 32 KiB of workgroup memory beside the scores.
const MAX_COOP_HEAD: usize = 128;

/// The rows in a tile. On the matrix units, each of four subgroups takes as many as a matrix has.
pub fn tile_rows(graph: &Graph, target: &Target) -> usize {
    matrix_units(graph, target).map_or(32, |units| 4 * units.side)
}

/// All of a graph's attention ops share the table's tiles, so they use the matrix units only if all can.
fn matrix_units(graph: &Graph, target: &Target) -> Option<MatrixUnits> {
    let fits =
        || graph.nodes().iter().all(|node| !matches!(node.op, Op::Attention { spec, .. } if spec.heads.size > MAX_COOP_HEAD));
    target.matrix_units.filter(|_| target.uses(Variant::CoopAttention) && fits())
}

impl KernelSelector {
    pub(super) fn attention(&self, value: Value, work: &Attention, class: usize) -> Vec<Launch> {
        match *work {
            Attention::Prepare { qkv, heads, ref rope } => vec![self.prepare_qkv(value, qkv, heads, rope.as_ref())],
            Attention::Forward { heads } => {
                let rows = if self.training.is_some() { Vec::new() } else { self.attend_rows(value, heads) };
                let tiles = (class >= SHORTEST_TILED).then(|| self.attend_tiles(value, heads));
                self.quantize_heads(value).into_iter().chain(rows).chain(tiles).collect()
            }
            Attention::Backward(ref backward) => self.attention_backward(value, backward),
        }
    }

    fn attention_units(&self) -> Option<MatrixUnits> {
        matrix_units(&self.graph, &self.target)
    }

    fn prepare_qkv(&self, value: Value, [q, k, v]: [Value; 3], heads: Heads, rope: Option<&RopeSpec>) -> Launch {
        let all_heads = self.stored_heads(value);
        let [k, v] = [k, v].map(|x| if self.owns_cache(value) { self.result(x) } else { Buffer::Unused });
        let launch = if self.training.is_some() && self.attention_units().is_some() {
            with_narrowing(self.launch("narrow qkv", value), self.spec(value), all_heads, split_pairs(rope))
                .with(part!("attention/narrow_qkv"))
                .moves(Per::Count, 2 * all_heads * heads.size)
                .bind("halves", self.f16_heads(value, all_heads, heads))
                .bind("scales", self.head_scales(value, heads))
                .with_rope(rope)
        } else {
            let launch = self.with_heads_output(self.launch("cache write", value), value, heads, rope);
            launch.with(part!("unfused/stage")).set("SPLIT_PAIRS", split_pairs(rope)).set("OUT_HEADS", all_heads)
        };
        launch.moves(Per::Count, 4 * all_heads * heads.size).bind("q", self.result(q)).bind("k", k).bind("v", v)
    }

    fn attend_tiles(&self, value: Value, heads: Heads) -> Launch {
        self.with_sinks(self.over_tiles("attention tiled", value, heads, false, 2), value)
            .with(if self.attention_units().is_some() { part!("attention/coop") } else { part!("attention/tile") })
            .bind("dy", Buffer::Unused)
            .bind("lse", self.lse(value, heads))
            .bind("y", self.result(value))
    }

    /// A launch on the tiles of the attention op `value`, which takes `products` dot products for each query and key.
    fn over_tiles(&self, name: &str, value: Value, heads: Heads, key_tiles: bool, products: usize) -> Launch {
        let (launch, rows) = (self.start(name, Count::Tiles), tile_rows(&self.graph, &self.target));
        let cached = |launch| self.reading_cache(launch, value).with(part!("attention/cached"));
        let launch = match self.attention_units() {
            Some(units) if self.training.is_some() => with_heads(on_matrix_units(launch, units), self.spec(value))
                .with(part!("attention/fetch_halves"))
                .bind("qkv", self.f16_heads(value, heads.query + 2 * heads.kv, heads))
                .bind("scales", self.head_scales(value, heads)),
            Some(units) => cached(on_matrix_units(launch, units)).with(part!("attention/fetch_cached")),
            // A wide head's sums take too many registers unless more threads share them.
            None => {
                cached(launch).set("THREADS", self.target.tiling.attention_threads.max(if heads.size > 64 { 128 } else { 64 }))
            }
        };
        with_window(launch, self.spec(value))
            .set("SPLIT_PAIRS", 0)
            .set("ROWS", rows)
            .set("KEY_TILES", key_tiles)
            .groups(1, if key_tiles { heads.kv } else { heads.query })
            .work(0, products * heads.query * heads.size)
            .moves(Per::Count, rows * (8 * heads.query * heads.size + self.slot_bytes(value)))
    }

    fn with_sinks(&self, launch: Launch, value: Value) -> Launch {
        let sinks = self.spec(value).sinks.map(|sinks| self.weights(Weights::Vectors(vec![sinks])));
        launch.set("SINKS", sinks.is_some()).bind("sinks", sinks.unwrap_or(Buffer::Unused))
    }

    /// The log-sum-exp of each head of the attention op `value`.
    fn lse(&self, value: Value, heads: Heads) -> Buffer {
        self.temporary(value, "lse", 4 * heads.query)
    }

    /// `count` heads of each row, as f16.
    fn f16_heads(&self, owner: Value, count: usize, heads: Heads) -> Buffer {
        self.temporary(owner, "halves", 2 * count * heads.size.next_multiple_of(8))
    }

    /// Those of the heads of q, k, v and dy.
    fn head_scales(&self, value: Value, heads: Heads) -> Buffer {
        self.temporary(value, "scales", 4 * 2 * (heads.query + heads.kv))
    }
}

fn with_window(launch: Launch, spec: AttentionSpec) -> Launch {
    // No sequence is as long as a window that would overflow the shader's sums.
    let window = if spec.max_keys() < 1 << 31 { spec.max_keys() } else { 0 };
    launch.set("WINDOW", window).set("CAUSAL", spec.causal)
}

fn on_matrix_units(launch: Launch, units: MatrixUnits) -> Launch {
    with_matrix_units(launch, units)
        .with(if units.scalar_pointers { part!("attention/scores_scalars") } else { part!("attention/scores_quads") })
        .set("THREADS", 4 * units.lanes.max(32))
}

/// For a kernel that takes `count` heads of each row. A workgroup takes 16.
fn with_narrowing(launch: Launch, spec: AttentionSpec, count: usize, split_pairs: usize) -> Launch {
    with_heads(launch, spec).set("SPLIT_PAIRS", split_pairs).set("HEADS", count).groups(16, count)
}
