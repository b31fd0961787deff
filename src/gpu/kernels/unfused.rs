//! The kernel for ops that found no matmul to join. It has a workgroup per row.

use super::{
    KernelSelector, Launch,
    operand::Operand,
    parts::{Destination, row_threads},
};
use crate::{
    gpu::{
        fuse::{Epilogue, Prologue},
        shader::part,
    },
    graph::Value,
};

impl KernelSelector {
    pub(super) fn rows(&self, value: Value, input: &Prologue, output: &Epilogue) -> Launch {
        let whole = self.input(input);
        // A norm of each head takes the heads as rows.
        let width = input.norm.map_or(whole.width, |norm| self.graph[norm.gain].cols());
        let (launch, parts) = (self.launch(self.graph[value].op.name(), value), whole.width / width);
        let rows = Operand { reads: whole.reads.iter().map(|(buffer, _)| (buffer.clone(), width)).collect(), width, ..whole };
        let launch = self.with_input(launch, &rows, row_threads(width), 1).in_parts(parts);
        Destination { width, ..self.destination(value, output) }.attach(launch).with(part!("unfused/rows"))
    }
}
