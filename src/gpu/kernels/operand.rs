//! The rows that a kernel reads, with the prologue that makes them.

use super::{KernelSelector, Launch, Per, class_of};
use crate::{
    gpu::{
        buffer::{ALIGNMENT, Buffer, Weights},
        fuse::{Prologue, Source},
        shader::part,
        table::Count,
    },
    graph::{Activation, ColumnMap, Norm, Value},
};

#[derive(Clone)]
pub struct Operand {
    pub source: Source,
    /// The buffers of the source, each with its width. There are none if the rows exist only in prepared form.
    pub reads: Vec<(Buffer, usize)>,
    pub width: usize,
    pub select: bool,
    pub norm: Option<Norm>,
    pub count: Count,
    /// The most rows.
    pub rows: usize,
    /// With `label`, it names the temporaries that are derived from these rows.
    pub owner: Value,
    pub label: String,
}

impl Operand {
    /// Rows with no prologue.
    pub fn plain(buffer: Buffer, width: usize, count: Count, rows: usize, owner: Value) -> Self {
        let reads = vec![(buffer, width)];
        Self { source: Source::Plain, reads, width, select: false, norm: None, count, rows, owner, label: "plain".into() }
    }

    /// As many rows, in another buffer and with no prologue.
    pub fn stored_in(&self, buffer: Buffer, width: usize) -> Self {
        Self { label: self.label.clone(), ..Self::plain(buffer, width, self.count, self.rows, self.owner) }
    }

    pub fn labelled(self, label: &str) -> Self {
        Self { label: label.into(), ..self }
    }

    /// Whether a kernel can read the rows straight from their buffer.
    pub fn is_plain(&self) -> bool {
        self.source == Source::Plain && self.norm.is_none()
    }

    /// Whether each row, before any norm, is the same row of one buffer.
    pub fn is_stored_whole(&self) -> bool {
        self.source == Source::Plain && !self.select
    }

    /// The most rows in a step of this class.
    pub fn rows_in(&self, class: usize) -> usize {
        if class == class_of(self.rows) { self.rows } else { class }
    }

    pub fn derived(&self, role: &str, row_bytes: usize) -> Buffer {
        Buffer::Temporary { owner: self.owner, role: format!("{} {role}", self.label), bytes: (self.rows * row_bytes) as u64 }
    }

    /// Has a kernel read the rows without their norm, `batch` at a time.
    pub fn attach(&self, launch: Launch, batch: usize) -> Launch {
        let quads = |index: usize| self.reads[index].1.div_ceil(4);
        let mut buffers = Vec::from_iter(self.reads.iter().map(|(buffer, _)| buffer.clone()));
        let (launch, names): (_, &[_]) = match self.source {
            Source::Plain => from_value(launch, 1.0, Activation::Identity),
            Source::Scaled(factor) => from_value(launch, factor, Activation::Identity),
            Source::Activated(activation) => from_value(launch, 1.0, activation),
            Source::Columns(map) => {
                let from = self.reads[0].1;
                let launch = launch
                    .with(part!("input/from_columns"))
                    .set("X_COLUMNS", from)
                    .set("X_HEAD_PITCH", 1)
                    .set("NEW_HEAD_PITCH", 1)
                    .set("SKIPPED", if let ColumnMap::Slice(start) = map { skip_columns(&mut buffers[0], start) } else { 0 })
                    .set("PADDING", if let ColumnMap::Pad(start) = map { start } else { 0 })
                    .set("REPEATS", if map == ColumnMap::Repeat { self.width / from } else { 1 })
                    .set("SUMMED", if map == ColumnMap::SumHeads { from / self.width } else { 1 });
                (launch, &["x"])
            }
            Source::Gated { activation, up_start } => {
                let launch = launch
                    .with(part!("input/from_gated"))
                    .set("IN_ACTIVATION", activation)
                    .set("GATE_WIDTH", self.reads[0].1)
                    .set("UP_PITCH", quads(1))
                    .set("UP_START", skip_columns(&mut buffers[1], up_start) / 4);
                (launch, &["gate", "up"])
            }
            Source::GateGrad(activation) | Source::UpGrad(activation) | Source::GatedGrads(activation) => {
                let launch = launch.with(part!("input/from_gated_grad")).set("GATE_QUADS", quads(0));
                let launch = launch.set("FOR_GATE", !matches!(self.source, Source::UpGrad(_)));
                (launch.set("IN_ACTIVATION", activation), &["dy", "gate", "up"])
            }
            Source::Joined => {
                let launch = launch.with(part!("input/from_joined")).set("FIRST_QUADS", quads(0)).set("SECOND_QUADS", quads(1));
                (launch, &["first", "second", "third"])
            }
        };
        let launch = self.with_shape(launch, batch).moves(Per::Count, self.reads.iter().map(|(_, width)| 4 * width).sum());
        names.iter().zip(buffers.iter().cycle()).fold(launch, |launch, (name, buffer)| launch.bind(name, buffer.clone()))
    }

    /// Sets the constants that every source of rows needs.
    pub fn with_shape(&self, launch: Launch, batch: usize) -> Launch {
        launch.set("WIDTH", self.width).set("SELECT", self.select).set("BATCH", batch)
    }
}

impl KernelSelector {
    pub(super) fn operand(&self, x: Value) -> Operand {
        Operand::plain(self.result(x), self.graph[x].width, Count::Rows(self.graph[x].rows), self.max_rows(x), x)
    }

    pub(super) fn input(&self, input: &Prologue) -> Operand {
        let Prologue { value, source, ref reads, select, norm } = *input;
        let width = match source {
            Source::Joined => reads.iter().map(|&read| self.graph[read].width).sum(),
            Source::GatedGrads(_) => 2 * self.graph[value].width,
            _ => self.graph[value].width,
        };
        // A prologue that the backward pass computes again then has the forward one's name, and its rows are kept.
        let keeps = self.training.as_ref().is_some_and(|training| training.keeps_prepared_rows);
        Operand {
            source,
            reads: reads.iter().map(|&read| (self.result(read), self.graph[read].width)).collect(),
            width,
            select,
            norm,
            owner: if keeps { reads[0] } else { value },
            label: format!("{source:?} {reads:?} {norm:?}"),
            ..self.operand(value)
        }
    }

    /// The whole prologue, for `batch` rows at a time.
    pub(super) fn with_input(&self, launch: Launch, input: &Operand, threads: usize, batch: usize) -> Launch {
        self.with_norm(input.attach(self.with_reduce(launch, threads), batch), input.norm)
    }

    pub(super) fn with_norm(&self, launch: Launch, norm: Option<Norm>) -> Launch {
        let Some(norm) = norm else { return launch.with(part!("input/no_norm")) };
        launch
            .with(part!("input/norm"))
            .set("RMS_NORM", norm.bias.is_none())
            .set("EPS", norm.eps)
            .set("NORM_HAS_GAIN", norm.gain.is_some())
            .set("NORM_OFFSET", norm.offset)
            .bind("affine", self.affine(norm))
    }

    /// A norm's gain and bias, which are bound as one.
    pub(super) fn affine(&self, norm: Norm) -> Buffer {
        if norm.gain.is_some() { self.weights(Weights::Vectors(norm.weights())) } else { Buffer::Unused }
    }
}

fn from_value(launch: Launch, factor: f32, activation: Activation) -> (Launch, &'static [&'static str]) {
    (launch.with(part!("input/from_value")).set("IN_FACTOR", factor).set("IN_ACTIVATION", activation), &["x"])
}

/// Moves the start of a value's buffer as near to column `start` as a binding can, and returns the columns that remain.
/// Layers that each read their own slice of one value then share a shader.
fn skip_columns(buffer: &mut Buffer, start: usize) -> usize {
    let offset = 4 * start as u64 / ALIGNMENT * ALIGNMENT;
    match *buffer {
        Buffer::Temporary { bytes, .. } if offset > 0 => {
            *buffer = buffer.clone().view(offset..bytes);
            start - offset as usize / 4
        }
        _ => start,
    }
}
