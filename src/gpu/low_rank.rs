//! LoRA at inference: the changes to the segments of a joined matrix become two thin products, which give its bias.

use super::{
    fuse::{FusedOp, Task},
    matrix::{JoinedLora, Matrix, Segment},
};
use crate::{
    graph::{Graph, Lora, Op, Weight},
    tensor::Tensor,
};
use std::collections::BTreeMap;

/// Gives each product its LoRA, and adds the joined weights to `graph`.
pub fn join_loras(graph: &mut Graph, tasks: &mut [Task]) {
    let loras = BTreeMap::from_iter(graph.nodes().iter().filter_map(|node| match node.op {
        Op::Linear { weight, lora, .. } => Some((weight, lora?)),
        _ => None,
    }));
    for task in tasks {
        if let FusedOp::Project { matrix, lora, .. } = &mut task.op {
            *lora = join(graph, matrix, &loras);
        }
    }
}

/// Stacks the As, and gives each B zeros in the columns of the others.
fn join(graph: &mut Graph, matrix: &Matrix, loras: &BTreeMap<Weight, Lora>) -> Option<JoinedLora> {
    let own = Vec::from_iter(matrix.segments.iter().filter_map(|segment| loras.get(&segment.weight)));
    let scale = own.first()?.scale;
    let mut factors = Vec::from_iter(own.iter().map(|lora| lora.a));
    // The parts of a fused matrix share theirs.
    factors.dedup();
    let a = Tensor::stack(factors.iter().map(|&a| graph[a].clone()).collect());
    let widen = |&Segment { weight, bias }: &Segment| {
        let b = match loras.get(&weight) {
            Some(lora) => {
                let before = factors.iter().take_while(|&&a| a != lora.a).map(|&a| graph[a].rows()).sum();
                let (own, factor) = (&graph[lora.b], lora.scale / scale);
                // One scale serves the joined product, so a module that has another carries the difference in its B.
                let rescaled =
                    || Tensor::from_f32(own.cols(), &Vec::from_iter(own.to_f32().iter().map(|value| value * factor))).ok();
                (factor != 1.0).then(rescaled).flatten().unwrap_or(own.clone()).padded(before, a.rows())
            }
            None => Tensor::constant(graph[weight].rows(), a.rows(), 0.0),
        };
        Segment { weight: graph.weight("joined B", b), bias }
    };
    let b = Matrix { segments: matrix.segments.iter().map(widen).collect(), order: matrix.order };
    Some(JoinedLora { a: Matrix::of(graph.weight("joined A", a)), b, scale })
}
