//! Attention over the paged cache: tiles for long spans, and a workgroup per row and split for the rest.

use super::{Chooser, Launch, Per, Target, cache::with_heads, parts::Destination, tiled::with_matrix_units};
use crate::{
    gpu::{
        Variant,
        adapter::MatrixUnits,
        buffer::{Buffer, Weights},
        fuse::Output,
        shader::part,
        table::{Count, KEY_BLOCK, MOST_PARTS, SHORTEST_TILED},
    },
    graph::{Graph, Heads, Norm, Op, Pairing, Qkv, Value},
};

/// The widest head whose sums fit in registers and workgroup memory.
pub const LARGEST_HEAD: usize = 256;

/// The rows in a tile: as many as fit in workgroup memory with the graph's widest head.
pub fn tile_rows(graph: &Graph, target: &Target) -> Option<usize> {
    let sizes =
        graph.nodes().iter().filter_map(|node| if let Op::Attention { heads, .. } = node.op { Some(heads.size) } else { None });
    match sizes.max()? {
        ..=64 => Some(32),
        65..=128 => Some(if matrix_units(target).is_some() { 32 } else { 16 }),
        _ => None,
    }
}

fn matrix_units(target: &Target) -> Option<MatrixUnits> {
    target.matrix_units.filter(|_| target.uses(Variant::CoopAttention))
}

/// `attention/sides.wgsl` numbers the output after the three gradients.
const OUTPUT: usize = 3;

impl Chooser {
    pub(super) fn attend(&self, value: Value, heads: Heads, class: usize) -> Vec<Launch> {
        let tiled = (class >= SHORTEST_TILED).then(|| self.attend_tiles(value, heads)).flatten();
        if self.training.is_some() {
            return tiled.into_iter().collect();
        }
        let parts = Buffer::Temporary {
            owner: value,
            role: "parts".into(),
            bytes: (4 * MOST_PARTS * heads.query * (heads.size + 2)) as u64,
        };
        let bundles = heads.group().div_ceil(4);
        let row = self
            .with_reduce(self.with_cache(self.start("attention", Count::Parts), value, heads), KEY_BLOCK)
            .with(part!("attention/row"))
            .set("HEADS", heads.group().div_ceil(bundles))
            .groups(1, heads.kv * bundles)
            .work(0, 2 * heads.query * heads.size)
            .moves(Per::Pair, self.cell_bytes(heads));
        let merge = with_heads(self.start("attention merge", Count::SplitRows), heads)
            .with(part!("attention/merge"))
            .groups(1, heads.query);
        [row, merge]
            .map(|launch| launch.bind("parts", parts.clone()).bind("y", self.result(value)))
            .into_iter()
            .chain(tiled)
            .collect()
    }

    fn attend_tiles(&self, value: Value, heads: Heads) -> Option<Launch> {
        let rows = tile_rows(&self.graph, &self.target)?;
        let launch = self.over_tiles("attention tiled", value, heads, rows, 2);
        let launch = match matrix_units(&self.target) {
            Some(units) => {
                on_matrix_units(with_sides(launch, OUTPUT), units).bind("dy", Buffer::Unused).bind("dots", Buffer::Unused)
            }
            None => {
                let across = (4 * self.target.tiling.attention_threads / rows).clamp(16, 32);
                on_floats(launch, rows, across).with(part!("attention/tile"))
            }
        };
        Some(launch.bind("y", self.result(value)).groups(1, heads.query))
    }

    pub(super) fn attention_grad(&self, value: Value, of: Qkv, [dy, dots, y]: [Value; 3], heads: Heads) -> Launch {
        let (rows, products) = (tile_rows(&self.graph, &self.target).unwrap_or_default(), if of == Qkv::Value { 2 } else { 3 });
        let launch = with_sides(self.over_tiles("attention grad", y, heads, rows, products), of as usize);
        let launch = match matrix_units(&self.target) {
            Some(units) => on_matrix_units(launch, units),
            // Wide heads leave workgroup memory for fewer of the other rows.
            None => on_floats(launch, rows, if heads.size <= 64 { 16 } else { 8 }).with(part!("backward/attention")),
        };
        launch
            .bind("dy", self.result(dy))
            .bind("dots", self.result(dots))
            .bind("y", self.result(value))
            .groups(1, if of == Qkv::Query { heads.query } else { heads.kv })
    }

    pub(super) fn head_dots(&self, value: Value, a: Value, b: Value) -> Launch {
        let heads = self.graph[value].width;
        self.launch("head dots", value)
            .moves(Per::Count, 8 * self.graph[a].width)
            .with(part!("backward/head_dots"))
            .set("HEADS", heads)
            .set("HEAD_SIZE", self.graph[a].width / heads)
            .bind("a", self.result(a))
            .bind("b", self.result(b))
            .bind("y", self.result(value))
    }

    /// Norms the query and key heads in `joined`, and hands all heads to `output`.
    pub(super) fn head_norm(&self, value: Value, joined: Destination, [query, key]: [Norm; 2], output: &Output) -> Launch {
        self.with_output(self.launch("head norm", value), value, output)
            .with(part!("attention/head_norm"))
            .set("QUERY_EPS", query.eps)
            .set("KEY_EPS", key.eps)
            .set("HALF_SPLIT", matches!(output, Output::Heads { rope: Some(rope), .. } if rope.pairing == Pairing::HalfSplit))
            .bind("x", joined.buffer)
            .bind("gains", self.weights(Weights::Vectors(vec![query.gain, key.gain])))
            .groups(1, joined.width.div_ceil(4 * 64))
    }

    /// A launch on the attention op `value` in tiles of `rows`, which takes `products` dot products for each pair.
    fn over_tiles(&self, name: &str, value: Value, heads: Heads, rows: usize, products: usize) -> Launch {
        self.with_cache(self.start(name, Count::Tiles), value, heads)
            .bind("log_totals", self.temporary(value, "log totals", 4 * heads.query))
            .work(0, products * heads.query * heads.size)
            .moves(Per::Count, rows * (8 * heads.query * heads.size + self.cell_bytes(heads)))
    }
}

fn with_sides(launch: Launch, of: usize) -> Launch {
    launch.with(part!("backward/links")).with(part!("attention/sides")).set("OF", of)
}

/// With `across` threads for every four rows.
fn on_floats(launch: Launch, rows: usize, across: usize) -> Launch {
    launch.with(part!("attention/tiles")).set("DOWN", rows / 4).set("ACROSS", across)
}

fn on_matrix_units(launch: Launch, units: MatrixUnits) -> Launch {
    with_matrix_units(launch, units)
        .with(part!("attention/coop_stage"))
        .with(part!("attention/coop_squares"))
        .with(part!("attention/coop"))
        .set("THREADS", 4 * units.lanes.max(32))
}
