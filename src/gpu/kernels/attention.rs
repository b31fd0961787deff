//! Attention over the paged cache: tiles for long spans, and a workgroup per row and split for the rest.

use super::{
    Chooser, Launch,
    parts::{Destination, with_heads},
};
use crate::{
    gpu::{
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
pub fn tile_rows(graph: &Graph) -> Option<usize> {
    let sizes =
        graph.nodes().iter().filter_map(|node| if let Op::Attention { heads, .. } = node.op { Some(heads.size) } else { None });
    match sizes.max()? {
        ..=64 => Some(32),
        65..=128 => Some(16),
        _ => None,
    }
}

impl Chooser {
    pub(super) fn attend(&self, value: Value, heads: Heads, class: usize) -> Vec<Launch> {
        let tiled = (class >= SHORTEST_TILED && tile_rows(&self.graph).is_some()).then(|| {
            self.over_tiles("attention tiled", value, heads, 16)
                .with(part!("attention/tile"))
                .bind("y", self.result(value))
                .groups(1, heads.query)
        });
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
            .work(0, 2 * heads.query * heads.size);
        let merge = with_heads(self.start("attention merge", Count::SplitRows), heads)
            .with(part!("attention/merge"))
            .groups(1, heads.query);
        [row, merge]
            .map(|launch| launch.bind("parts", parts.clone()).bind("y", self.result(value)))
            .into_iter()
            .chain(tiled)
            .collect()
    }

    pub(super) fn attention_grad(&self, value: Value, of: Qkv, [dy, dots, y]: [Value; 3], heads: Heads) -> Launch {
        // Wide heads leave workgroup memory for fewer of the other rows.
        self.over_tiles("attention grad", y, heads, if heads.size <= 64 { 16 } else { 8 })
            .with(part!("backward/links"))
            .with(part!("backward/attention"))
            .set("OF", of as usize)
            .bind("dy", self.result(dy))
            .bind("dots", self.result(dots))
            .bind("y", self.result(value))
            .groups(1, if of == Qkv::Query { heads.query } else { heads.kv })
    }

    pub(super) fn head_dots(&self, value: Value, a: Value, b: Value) -> Launch {
        let heads = self.graph[value].width;
        self.launch("head dots", value)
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

    /// A launch on the tiles of the attention op `value`, with `across` threads for every four rows.
    fn over_tiles(&self, name: &str, value: Value, heads: Heads, across: usize) -> Launch {
        self.with_cache(self.start(name, Count::Tiles), value, heads)
            .with(part!("attention/tiles"))
            .set("DOWN", tile_rows(&self.graph).unwrap_or_default() / 4)
            .set("ACROSS", across)
            .bind("log_totals", self.temporary(value, "log totals", 4 * heads.query))
            .work(0, 2 * heads.query * heads.size)
    }
}
