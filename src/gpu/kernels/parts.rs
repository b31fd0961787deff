//! The parts that kernels share: reductions, prologues, weight decoders and epilogues.

use super::{Chooser, Launch, Per, class_of};
use crate::{
    gpu::{
        Variant,
        buffer::{Buffer, Contents, Weights},
        fuse::{Finish, Input, Output},
        matrix::{CHUNK, Matrix},
        shader::part,
        table::Count,
    },
    graph::{Norm, State, Value},
    tensor::DType,
};
use std::ops::Range;

/// Threads of a kernel that has a workgroup for each row.
pub const ROW_THREADS: usize = 128;

/// Rows that a kernel reads, with their prologue.
#[derive(Clone)]
pub struct Operand {
    pub buffer: Buffer,
    pub width: usize,
    pub select: bool,
    pub norm: Option<Norm>,
    pub count: Count,
    /// The most rows.
    pub rows: usize,
    /// With `label`, it names the temporaries that are derived from these rows.
    pub owner: Value,
    pub label: &'static str,
}

impl Operand {
    /// The most rows in a step of this class.
    pub fn rows_in(&self, class: usize) -> usize {
        if class == class_of(self.rows) { self.rows } else { class }
    }

    pub fn derived(&self, role: &str, row_bytes: usize) -> Buffer {
        Buffer::Temporary { owner: self.owner, role: format!("{} {role}", self.label), bytes: (self.rows * row_bytes) as u64 }
    }
}

/// Rows that a kernel stores.
#[derive(Clone)]
pub struct Destination {
    pub buffer: Buffer,
    pub width: usize,
    pub finish: Finish<Buffer>,
    /// Add to what is there.
    pub adds: bool,
}

impl Destination {
    pub fn plain(buffer: Buffer, width: usize) -> Self {
        Self { buffer, width, finish: Finish::Nothing, adds: false }
    }

    pub fn attach(&self, launch: Launch) -> Launch {
        let other =
            if let Finish::GeluSlope(other) | Finish::Plus(other) = &self.finish { other.clone() } else { Buffer::Unused };
        let passes = 1 + usize::from(other != Buffer::Unused) + usize::from(self.adds);
        launch
            .moves(Per::Count, passes * 4 * self.width)
            .with(part!("output/store"))
            .set("OUT_QUADS", self.width.div_ceil(4))
            .set("GELU", matches!(self.finish, Finish::Gelu))
            .set("GELU_SLOPE", matches!(self.finish, Finish::GeluSlope(_)))
            .set("RESIDUAL", matches!(self.finish, Finish::Plus(_)))
            .set("FACTOR", if let Finish::Times(factor) = self.finish { factor } else { 1.0 })
            .set("ADD_TO_Y", self.adds)
            .bind("other", other)
            .bind("y", self.buffer.clone())
    }
}

impl Chooser {
    pub(super) fn operand(&self, x: Value) -> Operand {
        let (count, rows) = (Count::Rows(self.graph[x].rows), self.most_rows(x));
        Operand {
            buffer: self.result(x),
            width: self.graph[x].width,
            select: false,
            norm: None,
            count,
            rows,
            owner: x,
            label: "plain",
        }
    }

    /// The input of the task that ends in `value`.
    pub(super) fn input(&self, value: Value, Input { x, select, norm }: Input) -> Operand {
        if !select && norm.is_none() {
            return self.operand(x);
        }
        Operand { buffer: self.result(x), width: self.graph[x].width, select, norm, label: "input", ..self.operand(value) }
    }

    pub(super) fn destination(&self, value: Value, output: &Output) -> Destination {
        let finish = match *output {
            Output::Store(Finish::Gelu) => Finish::Gelu,
            Output::Store(Finish::GeluSlope(x)) => Finish::GeluSlope(self.result(x)),
            Output::Store(Finish::Plus(x)) => Finish::Plus(self.result(x)),
            Output::Store(Finish::Times(factor)) => Finish::Times(factor),
            _ => Finish::Nothing,
        };
        Destination { finish, ..Destination::plain(self.result(value), self.graph[value].width) }
    }

    /// A trained weight lives in an arena.
    pub(super) fn weights(&self, weights: Weights) -> Buffer {
        let trained = self.training.as_ref().and_then(|training| training.arenas.find(&self.graph, &weights, State::Weights));
        trained.unwrap_or(Buffer::Weights(weights))
    }

    pub(super) fn affine(&self, norm: Norm) -> Buffer {
        self.weights(Weights::Vectors([norm.gain].into_iter().chain(norm.bias).collect()))
    }

    pub(super) fn with_reduce(&self, launch: Launch, threads: usize) -> Launch {
        let team = if self.uses(Variant::Subgroup) { part!("common/team_subgroup") } else { part!("common/team_shared") };
        launch.with(team).with(part!("common/reduce")).set("THREADS", threads)
    }

    /// The whole prologue, for `batch` rows at a time.
    pub(super) fn with_input(&self, launch: Launch, input: &Operand, threads: usize, batch: usize) -> Launch {
        with_rows(self.with_reduce(launch, threads), input)
            .with(part!("input/norm"))
            .set("NORM", input.norm.is_some())
            .set("CENTRE", input.norm.is_some_and(|norm| norm.bias.is_some()))
            .set("EPS", input.norm.map_or(0.0, |norm| norm.eps))
            .set("BATCH", batch)
            .bind("affine", input.norm.map_or(Buffer::Unused, |norm| self.affine(norm)))
    }

    /// A launch with a workgroup for each row of `input`, and its prologue.
    pub(super) fn over_rows(&self, name: &str, input: &Operand) -> Launch {
        self.with_input(self.start(name, input.count), input, ROW_THREADS, 1)
    }

    pub(super) fn parts_of(&self, matrix: &Matrix) -> Vec<Range<usize>> {
        matrix.parts(&self.graph, self.target.binding_limit)
    }

    /// The constants that place one part of a matrix.
    pub(super) fn with_part(&self, launch: Launch, matrix: &Matrix, channels: &Range<usize>) -> Launch {
        launch.set("CHANNELS", channels.len()).set("CHUNKS", matrix.chunks(&self.graph)).set("FIRST_CHANNEL", channels.start)
    }

    pub(super) fn with_weights(&self, launch: Launch, matrix: &Matrix, channels: &Range<usize>) -> Launch {
        let (launch, dtype) = (self.with_part(launch, matrix, channels), matrix.dtype(&self.graph, channels));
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
        .with(part!("weights/matrix"))
        .set("OFFSET", dtype.quant().is_some_and(|quant| quant.offset))
        .set("STAND_IN", false)
        .bind("weights", self.weights(Weights::Matrix { matrix: matrix.without_bias(), channels: channels.clone() }))
    }

    /// As [`Self::with_weights`], for a product that reads all of them, whose other side is `width` wide.
    pub(super) fn with_factor(&self, launch: Launch, matrix: &Matrix, channels: &Range<usize>, width: usize) -> Launch {
        let bytes = channels.len() * matrix.pitches(&self.graph, channels).iter().sum::<usize>();
        self.with_weights(launch, matrix, channels).work(channels.len() * width, 0).moves(Per::Dispatch, bytes)
    }

    pub(super) fn with_output(&self, launch: Launch, value: Value, output: &Output) -> Launch {
        match *output {
            Output::Store(_) => self.destination(value, output).attach(launch),
            Output::Gated => launch
                .moves(Per::Count, 4 * self.graph[value].width)
                .with(part!("output/gated"))
                .set("OUT_QUADS", self.graph[value].width.div_ceil(4))
                .bind("y", self.result(value)),
            Output::Heads { heads, ref rope, .. } => self.with_heads_output(launch, value, heads, rope.as_ref()),
        }
    }
}

/// Reads `input` without its norm.
pub fn with_rows(launch: Launch, input: &Operand) -> Launch {
    launch
        .moves(Per::Count, 4 * input.width)
        .with(part!("input/rows"))
        .set("WIDTH", input.width)
        .set("SELECT", input.select)
        .bind("x", input.buffer.clone())
}

/// Each row's bias starts `pitch` floats after the one before, so with 0 they share one.
pub fn with_bias(launch: Launch, bias: Buffer, pitch: usize) -> Launch {
    launch
        .moves(Per::Count, 4 * pitch)
        .with(part!("output/bias"))
        .set("BIAS", bias != Buffer::Unused)
        .set("BIAS_PITCH", pitch / 4)
        .bind("bias", bias)
}

pub fn with_history(launch: Launch) -> Launch {
    launch.with(part!("common/history")).bind("history", Buffer::Cells { contents: Contents::History, bytes: 8 })
}
