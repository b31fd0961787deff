//! Fusion that only inference can do, since no gradient reads the values in between.

use super::{Elementwise, Epilogue, FusedOp, Fuser, Fusion, Prologue, Task, training::MAX_SEGMENTS};
use crate::{
    gpu::matrix::Order,
    graph::{Activation, Op, Value},
};

impl Fuser<'_> {
    /// Makes `value` the prologue of a product. The product replaces `readers` of the ops that read `value`.
    pub(super) fn inference_prologue(&mut self, value: Value, readers: usize) -> Prologue {
        let is_private = self.private(value, readers).is_some();
        let moves_columns = |x: Value| matches!(self.graph[x].op, Op::Columns { .. });
        match self.graph[value].op {
            Op::Norm { x, norm } if norm.size == self.graph[x].width && is_private => {
                self.absorbed[value.0] = true;
                Prologue { value, norm: Some(norm), ..self.selection(x, 1) }
            }
            // Each product that reads a norm applies it by itself, which costs less than a dispatch.
            Op::Norm { x, norm } if norm.size == self.graph[x].width => {
                self.bypass(value, readers);
                Prologue { value, norm: Some(norm), ..Prologue::plain(x) }
            }
            // Any other gate is cheaper as an epilogue, where each entry is activated once.
            Op::Gated { gate, up, activation } if is_private && (moves_columns(gate) || moves_columns(up)) => {
                self.absorbed[value.0] = true;
                self.gated_prologue(value, gate, up, activation)
            }
            _ => self.selection(value, readers),
        }
    }

    fn selection(&mut self, value: Value, readers: usize) -> Prologue {
        let Some(&Op::SelectRows { x }) = self.private(value, readers) else { return Prologue::plain(value) };
        self.absorbed[value.0] = true;
        Prologue { value, select: true, ..Prologue::plain(x) }
    }

    /// `activation(gate) · up` as the epilogue of what makes both of them, or either.
    pub(super) fn gated_epilogue(&mut self, gate: Value, up: Value, activation: Activation) -> Option<FusedOp> {
        if self.fusion != Fusion::Inference {
            return None;
        }
        if let Some((input, matrix)) = self.linears(&[gate, up], Order::Alternating) {
            return Some(FusedOp::Project { input, matrix, lora: None, output: Epilogue::Gated(activation) });
        }
        self.absorb(up, Elementwise::GatedBy(activation, gate)).or_else(|| self.absorb(gate, Elementwise::Gate(activation, up)))
    }

    /// Moves the work of a task into an earlier one of its layer, where that saves a dispatch.
    pub(super) fn merge_tasks(&self, tasks: Vec<Task>) -> Vec<Task> {
        let mut merged: Vec<Task> = Vec::new();
        for task in tasks {
            let layer = self.graph[task.value].layer;
            let mut earlier = merged.iter_mut().rev().take_while(|earlier| self.graph[earlier.value].layer == layer);
            if !earlier.any(|earlier| {
                self.join_products(earlier, &task) || self.join_scale(earlier, &task) || self.join_gated_norm(earlier, &task)
            }) {
                merged.push(task);
            }
        }
        merged
    }

    /// Products of one input that have no epilogue become one matrix.
    fn join_products(&self, earlier: &mut Task, later: &Task) -> bool {
        let FusedOp::Project { input: same, matrix: next, output: Epilogue::Store(Elementwise::Nothing), .. } = &later.op else {
            return false;
        };
        let FusedOp::Project { input, matrix, output, .. } = &mut earlier.op else { return false };
        let mut values = match output {
            Epilogue::Store(Elementwise::Nothing) => vec![earlier.value],
            Epilogue::Split(values) => values.clone(),
            _ => return false,
        };
        let [dtype, next_dtype] = [&*matrix, next].map(|matrix| self.graph[matrix.segments[0].weight].dtype());
        let joins = input == same && dtype == next_dtype && values.len() < MAX_SEGMENTS;
        if joins {
            values.push(later.value);
            matrix.segments.extend(&next.segments);
            (matrix.order, *output) = (Order::Stacked, Epilogue::Split(values));
        }
        joins
    }

    /// A product with a weight of one value ends the kernel that stores its rows.
    fn join_scale(&self, earlier: &mut Task, later: &Task) -> bool {
        let Op::ScaleBy { x, weight } = self.graph[later.value].op else { return false };
        let FusedOp::Rows { scale: scale @ None, .. } = &mut earlier.op else { return false };
        let joins = earlier.value == x && self.private(x, 1).is_some() && self.graph[weight].cols() == 1;
        if joins {
            (*scale, earlier.value) = (Some(weight), later.value);
        }
        joins
    }
}
