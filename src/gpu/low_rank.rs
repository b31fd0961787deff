//! An adapter at inference. Its branches would keep their matrices from fusing, so they become the matrices' biases.

use super::{
    fuse::{self, Fusion, Task, Work},
    matrix::{Matrix, Segment},
};
use crate::{
    graph::{Branch, Graph, Value, Weight},
    tensor::Tensor,
};
use std::collections::BTreeMap;

/// The branches of a joined matrix as one: `b · (scale · a · x)`.
pub struct Change {
    pub a: Matrix,
    /// It has the matrix's channels and its bias.
    pub b: Matrix,
    pub scale: f32,
}

/// The tasks of inference. It adds the weights of their changes to `graph`.
pub fn fused_tasks(graph: &mut Graph) -> Vec<Task> {
    let branches = graph.cut_branches();
    let unread = branches.values().flat_map(|branch| branch.product.0..branch.sum.0).map(Value).collect();
    let mut tasks = fuse::tasks(graph, Fusion::Inference, &unread);
    for task in &mut tasks {
        if let Work::Project { matrix, change, .. } = &mut task.work {
            *change = join(graph, matrix, &branches);
        }
    }
    tasks
}

/// Stacks the As, and gives each B zeros in the columns of the others.
fn join(graph: &mut Graph, matrix: &Matrix, branches: &BTreeMap<Weight, Branch>) -> Option<Change> {
    let own = Vec::from_iter(matrix.segments.iter().filter_map(|segment| branches.get(&segment.weight)));
    let scale = own.first()?.scale;
    let mut factors = Vec::from_iter(own.iter().map(|branch| branch.a));
    // The parts of a fused matrix share theirs.
    factors.dedup();
    let a = Tensor::stack(factors.iter().map(|&a| graph[a].clone()).collect());
    let widen = |&Segment { weight, bias }: &Segment| {
        let b = match branches.get(&weight) {
            Some(branch) => {
                let before = factors.iter().take_while(|&&a| a != branch.a).map(|&a| graph[a].rows()).sum();
                graph[branch.b].padded(before, a.rows())
            }
            None => Tensor::constant(graph[weight].rows(), a.rows(), 0.0),
        };
        Segment { weight: graph.weight("joined B", b), bias }
    };
    let b = Matrix { segments: matrix.segments.iter().map(widen).collect(), order: matrix.order };
    Some(Change { a: Matrix::of(graph.weight("joined A", a)), b, scale })
}
