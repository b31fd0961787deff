//! Kernels for ops that found no matmul to join. Each has a workgroup per row.

use super::{
    Chooser, Launch,
    parts::{Destination, Operand},
};
use crate::{
    gpu::{
        fuse::{Input, Output},
        shader::part,
    },
    graph::Value,
};

impl Chooser {
    pub(super) fn rows(&self, value: Value, input: Input, output: &Output) -> Launch {
        let whole = self.input(value, input);
        let width = input.norm.map_or(whole.width, |norm| self.graph[norm.gain].cols());
        let launch =
            self.over_rows(self.graph[value].op.name(), &Operand { width, ..whole.clone() }).in_parts(whole.width / width);
        Destination { width, ..self.destination(value, output) }.attach(launch).with(part!("unfused/rows"))
    }

    /// `x` as rows of `width`, and how many of those make one of its own.
    pub(super) fn heads_as_rows(&self, x: Value, width: usize) -> (Operand, usize) {
        (Operand { width, ..self.operand(x) }, self.graph[x].width / width)
    }

    pub(super) fn gate(&self, value: Value, gate: Value, up: Value) -> Launch {
        self.with_output(self.launch("gated_silu", value), value, &Output::Gated)
            .with(part!("unfused/gate"))
            .bind("gate", self.result(gate))
            .bind("up", self.result(up))
    }
}
