//! The kernel for ops that found no matmul to join. It has a workgroup per row.

use super::{
    KernelSelector, Launch,
    operand::Operand,
    parts::{Destination, row_threads},
};
use crate::{
    gpu::{
        buffer::{Buffer, Weights},
        fuse::{Epilogue, Prologue, Source},
        shader::part,
    },
    graph::{ColumnMap, Value, Weight},
};

impl KernelSelector {
    pub(super) fn rows(&self, value: Value, input: &Prologue, output: &Epilogue, scale: Option<Weight>) -> Vec<Launch> {
        let (rows, y) = (self.input(input), self.destination(value, output));
        let Some(size) = input.norm.map(|norm| norm.size).filter(|&size| size < rows.width) else {
            let residual = self.normed_residual(&rows, &y, scale).map(Box::new);
            return vec![Launch { residual, ..self.row_kernel(value, &rows, 1, y, scale) }];
        };
        // A norm of each head takes the heads as rows.
        let heads = rows.width / size;
        self.on_heads(value, size, [input.reads[0]], y, scale, |[x], y, scale| {
            vec![self.row_kernel(value, &Operand { reads: vec![(x, size)], width: size, ..rows }, heads, y, scale)]
        })
    }

    /// Has `work` take each head of `size` channels as a row. A row is whole quads, so heads that are not get padded first.
    pub(super) fn on_heads<const N: usize>(
        &self,
        value: Value,
        size: usize,
        inputs: [Value; N],
        y: Destination,
        scale: Option<Weight>,
        work: impl FnOnce([Buffer; N], Destination, Option<Weight>) -> Vec<Launch>,
    ) -> Vec<Launch> {
        let (heads, padded) = (y.width / size, size.next_multiple_of(4));
        if heads == 1 || padded == size {
            return work(inputs.map(|x| self.result(x)), Destination { width: size, ..y }, scale);
        }
        let copy = |from: Buffer, [pitch, new_pitch]: [usize; 2], to: Destination, scale| {
            let rows = self.operand(value).stored_in(from, heads * pitch);
            let rows = Operand { source: Source::Columns(ColumnMap::Slice(0)), width: to.width, ..rows };
            self.row_kernel(value, &rows, 1, to, scale).set("X_HEAD_PITCH", pitch).set("NEW_HEAD_PITCH", new_pitch)
        };
        let room = |role: &str| self.temporary(value, role, 4 * heads * padded);
        let (copies, result) = (inputs.map(|x| room(&format!("padded {x:?}"))), room("padded result"));
        let mut launches = Vec::from_iter(
            inputs
                .iter()
                .zip(&copies)
                .map(|(&x, to)| copy(self.result(x), [size, padded], Destination::plain(to.clone(), heads * padded), None)),
        );
        launches.extend(work(copies, Destination::plain(result.clone(), size), None));
        launches.push(copy(result, [padded, size], y, scale));
        launches
    }

    /// Each row of `value` counts as `parts` of `rows`.
    fn row_kernel(&self, value: Value, rows: &Operand, parts: usize, y: Destination, scale: Option<Weight>) -> Launch {
        let launch = self.launch(self.graph[value].op.name(), value);
        y.attach(self.with_input(launch, rows, row_threads(rows.width), 1).in_parts(parts))
            .with(part!("unfused/rows"))
            .set("SCALE_WIDTH", scale.map_or(0, |weight| self.graph[weight].cols()))
            .bind("scale_weight", scale.map_or(Buffer::Unused, |weight| self.weights(Weights::Vectors(vec![weight]))))
    }
}
