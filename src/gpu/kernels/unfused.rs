//! Kernels for ops that found no matmul to join. Each has a workgroup per row.

use super::{Chooser, Launch, parts::turns};
use crate::{
    gpu::{
        fuse::{Input, Output},
        shader::part,
    },
    graph::{Heads, Pairing, Rope, Value},
};

pub const ROW_THREADS: usize = 128;

impl Chooser {
    pub(super) fn rows(&self, value: Value, input: Input, output: &Output) -> Launch {
        let launch = self.with_input(self.launch(self.graph[value].op.name(), value), input, ROW_THREADS, 1);
        self.with_output(launch, value, output).with(part!("unfused/rows"))
    }

    pub(super) fn gate(&self, value: Value, gate: Value, up: Value) -> Launch {
        self.with_output(self.launch("gated_silu", value), value, &Output::Gated)
            .with(part!("unfused/gate"))
            .bind("gate", self.result(gate))
            .bind("up", self.result(up))
    }

    pub(super) fn rope(&self, value: Value, x: Value, rope: &Rope) -> Launch {
        self.launch("rope", value)
            .with(part!("unfused/rope"))
            .set("WIDTH", self.graph[x].width)
            .set("HEAD_SIZE", rope.head_size())
            .set("HALF_SPLIT", rope.pairing == Pairing::HalfSplit)
            .bind("x", self.result(x))
            .bind("y", self.result(value))
            .bind("turns", turns(rope))
    }

    pub(super) fn stage(&self, value: Value, [q, k, v]: [Value; 3], heads: Heads) -> Launch {
        self.with_output(self.launch("cache write", value), value, &Output::Heads { heads, rope: None })
            .with(part!("unfused/stage"))
            .bind("q", self.result(q))
            .bind("k", self.result(k))
            .bind("v", self.result(v))
    }
}
