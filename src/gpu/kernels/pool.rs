//! The kernel that pools a sequence's rows into its embedding.

use super::{KernelSelector, Launch};
use crate::{
    gpu::shader::part,
    graph::{Pooling, Value},
};

impl KernelSelector {
    pub(super) fn pool(&self, value: Value, x: Value, pooling: Pooling) -> Launch {
        self.launch("pool", value)
            .with(part!("unfused/pool"))
            .set("QUADS", self.graph[x].width.div_ceil(4))
            .set("FROM_FIRST", pooling != Pooling::Last)
            .set("TO_LAST", pooling != Pooling::First)
            .bind("x", self.result(x))
            .bind("y", self.result(value))
    }
}
