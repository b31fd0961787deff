//! The rows that a kernel reads, with the prologue that makes them.

use super::{KernelSelector, Launch, Per, class_of};
use crate::{
    gpu::{
        buffer::{Buffer, Weights},
        fuse::{Prologue, Source},
        shader::part,
        table::Count,
    },
    graph::{Activation, Norm, Value},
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
        let (launch, names): (_, &[_]) = match self.source {
            Source::Plain => from_value(launch, 1.0, None),
            Source::Scaled(factor) => from_value(launch, factor, None),
            Source::Activated(activation) => from_value(launch, 1.0, Some(activation)),
            Source::Gated(activation) => {
                (launch.with(part!("input/from_gated")).set("IN_ACTIVATION", Some(activation)), &["gate", "up"])
            }
            Source::GatedGrad(activation) | Source::GatedGrads(activation) => {
                let launch = launch.with(part!("input/from_gated_grad")).set("GATE_QUADS", quads(0));
                (launch.set("IN_ACTIVATION", Some(activation)), &["dy", "gate", "up"])
            }
            Source::Joined => {
                let launch = launch.with(part!("input/from_joined")).set("FIRST_QUADS", quads(0)).set("SECOND_QUADS", quads(1));
                (launch, &["first", "second", "third"])
            }
        };
        let launch = self.with_shape(launch, batch).moves(Per::Count, self.reads.iter().map(|(_, width)| 4 * width).sum());
        names.iter().zip(self.reads.iter().cycle()).fold(launch, |launch, (name, (buffer, _))| launch.bind(name, buffer.clone()))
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
        let affine = self.weights(affine(norm));
        launch.with(part!("input/norm")).set("RMS_NORM", norm.bias.is_none()).set("EPS", norm.eps).bind("affine", affine)
    }
}

fn from_value(launch: Launch, factor: f32, activation: Option<Activation>) -> (Launch, &'static [&'static str]) {
    (launch.with(part!("input/from_value")).set("IN_FACTOR", factor).set("IN_ACTIVATION", activation), &["x"])
}

/// A norm's gain and bias, which are bound as one.
pub fn affine(norm: Norm) -> Weights {
    Weights::Vectors([norm.gain].into_iter().chain(norm.bias).collect())
}
