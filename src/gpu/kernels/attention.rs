//! Attention over the paged cache: tiles for long spans, and a workgroup per row and split for the rest.

use super::{Chooser, Launch, parts::with_heads};
use crate::{
    gpu::{
        buffer::Buffer,
        shader::part,
        table::{Count, KEY_BLOCK, MOST_PARTS, SHORTEST_TILED},
    },
    graph::{Graph, Heads, Op, Value},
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
        let start = |name, count| self.with_cache(Launch::new(name, count), value, heads).bind("y", self.result(value));
        let parts =
            Buffer::Temporary { owner: value, role: "parts", bytes: (4 * MOST_PARTS * heads.query * (heads.size + 2)) as u64 };
        let bundles = heads.group().div_ceil(4);

        let row = self
            .with_reduce(start("attention", Count::Parts), KEY_BLOCK)
            .with(part!("attention/row"))
            .set("HEADS", heads.group().div_ceil(bundles))
            .bind("parts", parts.clone())
            .groups(1, heads.kv * bundles);
        let merge = with_heads(Launch::new("attention merge", Count::SplitRows), heads)
            .with(part!("attention/merge"))
            .bind("parts", parts)
            .bind("y", self.result(value))
            .groups(1, heads.query);
        let tile = tile_rows(&self.graph).filter(|_| class >= SHORTEST_TILED).map(|rows| {
            start("attention tiled", Count::Tiles).with(part!("attention/tile")).set("DOWN", rows / 4).groups(1, heads.query)
        });
        [row, merge].into_iter().chain(tile).collect()
    }
}
