//! The parts that kernels share: reductions, prologues, weight decoders and epilogues.

use super::{Chooser, Launch};
use crate::{
    gpu::{
        Variant,
        buffer::{Buffer, Contents, Weights},
        fuse::{Input, Output},
        matrix::{CHUNK, Matrix},
        shader::part,
    },
    graph::{Heads, Math, Rope, Value},
    tensor::DType,
};
use std::ops::Range;

impl Chooser {
    pub(super) fn with_reduce(&self, launch: Launch, threads: usize) -> Launch {
        let team = if self.uses(Variant::Subgroup) { part!("common/team_subgroup") } else { part!("common/team_shared") };
        launch.with(team).with(part!("common/reduce")).set("THREADS", threads)
    }

    /// Reads `input` as it is stored, or from `x` in its place.
    pub(super) fn with_rows(&self, launch: Launch, input: Input, x: Buffer) -> Launch {
        launch.with(part!("input/rows")).set("WIDTH", self.graph[input.x].width).set("SELECT", input.select).bind("x", x)
    }

    /// The whole prologue, for `batch` rows at a time.
    pub(super) fn with_input(&self, launch: Launch, input: Input, threads: usize, batch: usize) -> Launch {
        let affine = input.norm.map(|norm| Weights::Vectors([norm.gain].into_iter().chain(norm.bias).collect()));
        self.with_rows(self.with_reduce(launch, threads), input, self.result(input.x))
            .with(part!("input/norm"))
            .set("NORM", input.norm.is_some())
            .set("CENTRE", input.norm.is_some_and(|norm| norm.bias.is_some()))
            .set("EPS", input.norm.map_or(0.0, |norm| norm.eps))
            .set("BATCH", batch)
            .bind("affine", affine.map_or(Buffer::Unused, Buffer::Weights))
    }

    /// The runs of channels that each fit in one binding.
    pub(super) fn parts_of(&self, matrix: &Matrix) -> Vec<Range<usize>> {
        matrix.split(&self.graph, 0..matrix.channels(&self.graph), self.target.binding_limit)
    }

    pub(super) fn with_weights(&self, launch: Launch, matrix: &Matrix, channels: Range<usize>) -> Launch {
        let dtype = matrix.dtype(&self.graph);
        match dtype.quant() {
            None if dtype == DType::F32 => launch.with(part!("weights/f32")),
            None => launch.with(part!("weights/half")).set("BRAIN_FLOAT", dtype == DType::Bf16),
            Some(quant) => launch
                .with(if quant.bits == 8 { part!("weights/bytes") } else { part!("weights/nibbles") })
                .with(part!("weights/blocks"))
                .set("BITS", quant.bits)
                .set("ZERO", usize::from(quant.zero))
                .set("BLOCK", quant.block / CHUNK)
                .set("FACTORS", quant.factors)
                .set("WIDE_SCALE", quant.wide_scale),
        }
        .set("OFFSET", dtype.quant().is_some_and(|quant| quant.offset))
        .with(part!("weights/matrix"))
        .set("CHANNELS", channels.len())
        .set("CHUNKS", matrix.chunks(&self.graph))
        .set("FIRST_CHANNEL", channels.start)
        .bind("weights", Buffer::Weights(Weights::Matrix { matrix: matrix.clone(), channels }))
    }

    pub(super) fn with_output(&self, launch: Launch, value: Value, output: &Output) -> Launch {
        let width = self.graph[value].width;
        match *output {
            Output::Store { gelu, residual } => store(launch, width, gelu, residual.map(|x| self.result(x)), self.result(value)),
            Output::Gated => launch.with(part!("output/gated")).set("OUT_QUADS", width.div_ceil(4)).bind("y", self.result(value)),
            Output::Heads { heads, ref rope } => self
                .with_cache(launch, value, heads)
                .with(part!("output/heads"))
                .set("ROPE", rope.is_some())
                .bind("turns", rope.as_ref().map_or(Buffer::Unused, turns)),
        }
    }

    /// The queries and the cache of the attention op `value`.
    pub(super) fn with_cache(&self, launch: Launch, value: Value, heads: Heads) -> Launch {
        let (format, channel_bytes) = match self.target.math {
            Math::Fast => (part!("attention/cache_16"), 2),
            Math::Exact => (part!("attention/cache_f32"), 4),
        };
        let size = heads.size.next_multiple_of(4);
        with_heads(launch, heads).with(format).bind("queries", self.temporary(value, "queries", 4 * heads.query * size)).bind(
            "cache",
            Buffer::Cells { contents: Contents::Cache(value), bytes: (2 * heads.kv * size * channel_bytes) as u64 },
        )
    }
}

pub fn store(launch: Launch, width: usize, gelu: bool, residual: Option<Buffer>, y: Buffer) -> Launch {
    launch
        .with(part!("output/store"))
        .set("OUT_QUADS", width.div_ceil(4))
        .set("GELU", gelu)
        .set("RESIDUAL", residual.is_some())
        .bind("residual", residual.unwrap_or(Buffer::Unused))
        .bind("y", y)
}

pub fn with_heads(launch: Launch, heads: Heads) -> Launch {
    launch.with(part!("attention/heads")).set("QUERY_HEADS", heads.query).set("KV_HEADS", heads.kv).set("HEAD_SIZE", heads.size)
}

pub fn with_history(launch: Launch) -> Launch {
    launch.with(part!("common/history")).bind("history", Buffer::Cells { contents: Contents::History, bytes: 8 })
}

pub fn turns(rope: &Rope) -> Buffer {
    let contents = Contents::Turns(rope.frequencies.iter().map(|frequency| frequency.to_bits()).collect());
    Buffer::Cells { contents, bytes: 4 * rope.head_size().next_multiple_of(4) as u64 }
}
