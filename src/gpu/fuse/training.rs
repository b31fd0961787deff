//! Fusion for a differentiated graph.
//!
//! Linear ops that share their input, as q, k and v do, become one joined matrix in all three products. Norms and
//! activations become the prologues of the products that read them.

use super::{Elementwise, Epilogue, FusedOp, Fuser, Fusion, Prologue, Source, Task};
use crate::{
    gpu::matrix::{Matrix, Order, Segment},
    graph::{Graph, Norm, Op, Term, Value, Weight},
};
use std::collections::BTreeSet;

/// A kernel binds a buffer for each segment of a joined matrix.
pub(super) const MAX_SEGMENTS: usize = 3;

/// The tasks, and the joined matrices that they read.
pub fn training_tasks(graph: &Graph, binding_limit: u64) -> (Vec<Task>, Vec<Matrix>) {
    let mut joined = siblings(graph, binding_limit);
    loop {
        let tasks = Fuser::new(graph, Fusion::Training, &joined).tasks();
        // A weight has one place in memory, so its matrix is joined in every product or in none.
        let matrices = tasks.iter().flat_map(|task| task.op.matrices());
        let alone =
            BTreeSet::from_iter(matrices.filter(|matrix| matrix.segments.len() == 1).map(|matrix| matrix.segments[0].weight));
        if joined.extract_if(.., |matrix| matrix.segments.iter().any(|segment| alone.contains(&segment.weight))).count() == 0 {
            return (tasks, joined);
        }
    }
}

/// Joins the forward linear ops that share an input and a weight type, and that are all trained or all frozen.
fn siblings(graph: &Graph, binding_limit: u64) -> Vec<Matrix> {
    let forward = graph.nodes().split_inclusive(|node| matches!(node.op, Op::CrossEntropy { .. })).next().unwrap_or_default();
    let read = Vec::from_iter(forward.iter().flat_map(|node| node.op.weights()));
    let mut groups: Vec<(_, Vec<Segment>)> = Vec::new();
    for node in forward {
        let Op::Linear { x, weight, bias, .. } = node.op else { continue };
        let trained = graph.trained().contains(&weight);
        let is_own =
            |own: &Weight| graph.trained().contains(own) == trained && read.iter().filter(|&other| other == own).count() == 1;
        if node.width.is_multiple_of(4) && node.op.weights().iter().all(is_own) {
            let key = (x, graph[weight].dtype(), trained, bias.is_some());
            match groups.iter_mut().find(|(other, segments)| *other == key && segments.len() < MAX_SEGMENTS) {
                Some((_, segments)) => segments.push(Segment { weight, bias }),
                None => groups.push((key, vec![Segment { weight, bias }])),
            }
        }
    }
    let matrices = groups.into_iter().map(|(_, segments)| Matrix { segments, order: Order::Stacked });
    matrices.filter(|matrix| matrix.segments.len() > 1 && matrix.parts(graph, binding_limit).len() == 1).collect()
}

impl<'a> Fuser<'a> {
    fn joined_with(&self, weight: Weight) -> Option<&'a Matrix> {
        self.joined.iter().find(|matrix| matrix.segments.iter().any(|segment| segment.weight == weight))
    }

    /// If `value` is a segment of a joined matrix: that matrix, its input, and the value of each segment.
    pub(super) fn joined_linears(&self, value: Value) -> Option<(&'a Matrix, Value, Vec<Value>)> {
        let Op::Linear { x, weight, .. } = self.graph[value].op else { return None };
        let matrix = self.joined_with(weight)?;
        // A layer that is computed again may read the same `x`, so only the ops on this side of the loss count.
        let loss = self.find(|op| matches!(op, Op::CrossEntropy { .. }))?;
        let find = |segment: &Segment| {
            let is_its = |op: &Op| matches!(*op, Op::Linear { x: input, weight, .. } if (input, weight) == (x, segment.weight));
            self.graph
                .values()
                .find(|&(other, node)| (other < loss) == (value < loss) && is_its(&node.op))
                .map(|(other, _)| other)
        };
        Some((matrix, x, matrix.segments.iter().map(find).collect::<Option<_>>()?))
    }

    /// The gradient of a value that several linear ops read is a chain of sums. `value` is the last of those.
    pub(super) fn summed_input_grads(&mut self, value: Value) -> Option<FusedOp> {
        let (mut products, mut rest) = (Vec::new(), Some(value));
        while let Some(sum) = rest.filter(|&sum| self.fusion == Fusion::Training && (sum == value || self.uses[sum.0] == 1)) {
            let (product, earlier) = if let Op::Add { a, b } = self.graph[sum].op { (b, Some(a)) } else { (sum, None) };
            let Some(&Op::LinearGrad { dy, weight }) = self.private(product, 1) else { break };
            products.push((weight, dy));
            (self.absorbed[sum.0], self.absorbed[product.0], rest) = (true, true, earlier);
        }

        let mut terms = Vec::new();
        while let Some(&(weight, dy)) = products.first() {
            let dy_of = |segment: &Segment| products.iter().find(|(weight, _)| *weight == segment.weight).map(|&(_, dy)| dy);
            let joined = self
                .joined_with(weight)
                .and_then(|matrix| Some((matrix.segments.iter().map(dy_of).collect::<Option<_>>()?, matrix)));
            let (dys, matrix): (Vec<_>, _) =
                joined.map_or_else(|| (vec![dy], Matrix::of(weight)), |(dys, matrix)| (dys, matrix.clone()));
            for (segment, &dy) in matrix.segments.iter().zip(&dys) {
                products.extract_if(.., |product| *product == (segment.weight, dy)).next();
            }
            terms.push((self.side_by_side(&dys), matrix));
        }
        (!terms.is_empty())
            .then(|| FusedOp::InputGrad { terms, output: Epilogue::Store(rest.map_or(Elementwise::Nothing, Elementwise::Plus)) })
    }

    /// The gradient of a matrix and of its bias. `value` is the last op that adds to either.
    pub(super) fn weight_grad(&mut self, value: Value) -> Option<FusedOp> {
        let own = [value, Value(value.0 - 1)]
            .into_iter()
            .filter_map(|outer| self.outer(outer))
            .find(|outer| outer.ops.contains(&value))?;
        let sibling = |segment: &Segment| {
            let is_its = |op: &Op| matches!(*op, Op::Accumulate { weight, term: Term::Outer { x, .. } } if (weight, x) == (segment.weight, own.x));
            self.outer(self.find(is_its)?).filter(|outer| outer.segment == *segment)
        };
        let joined = self
            .joined_with(own.segment.weight)
            .and_then(|matrix| matrix.segments.iter().map(sibling).collect::<Option<Vec<_>>>());
        let (x, order) = (own.x, if joined.is_some() { Order::Stacked } else { Order::Alternating });
        let outers = joined.unwrap_or(vec![own]);
        outers.iter().flat_map(|outer| &outer.ops).for_each(|op| self.absorbed[op.0] = true);
        Some(FusedOp::WeightGrad {
            dy: self.side_by_side(&Vec::from_iter(outers.iter().map(|outer| outer.dy))),
            x: self.input(x, outers.len()),
            matrix: Matrix { segments: outers.iter().map(|outer| outer.segment).collect(), order },
        })
    }

    fn outer(&self, value: Value) -> Option<Outer> {
        let Op::Accumulate { weight, term: Term::Outer { dy, x } } = self.graph[value].op else { return None };
        let bias = match self.graph.nodes().get(value.0 + 1).map(|node| &node.op) {
            Some(&Op::Accumulate { weight, term: Term::Sum { dy: same } }) if same == dy && self.fusion == Fusion::Training => {
                Some(weight)
            }
            _ => None,
        };
        let ops = (value.0..=value.0 + usize::from(bias.is_some())).map(Value).collect();
        Some(Outer { segment: Segment { weight, bias }, dy, x, ops })
    }

    /// Absorbs the gradient ops of a norm's gain and bias. They come just before `value`, the gradient of the norm's input.
    pub(super) fn affine_grads(&mut self, value: Value, dy: Value, norm: Norm) -> Vec<Weight> {
        let mut found = Vec::new();
        if self.fusion != Fusion::Training {
            return found;
        }
        // Forward values that are computed again may lie between them.
        for (earlier, node) in self.graph.values().rev().filter(|(earlier, _)| *earlier < value) {
            let Op::Accumulate { weight, term } = node.op else { continue };
            match term {
                Term::Gain { dy: same, norm: of, .. } if (same, of) == (dy, norm) => {}
                Term::Sum { dy: same } if (same, Some(weight)) == (dy, norm.bias) => {}
                _ => break,
            }
            if found.contains(&weight) {
                break;
            }
            self.absorbed[earlier.0] = true;
            found.push(weight);
        }
        found
    }

    /// Makes `value` the prologue of a product. The product replaces `readers` of the ops that read `value`.
    pub(super) fn prologue(&mut self, value: Value, readers: usize) -> Prologue {
        let op = &self.graph[value].op;
        let input = match *op {
            Op::Norm { x, norm } if norm.size == self.graph[x].width => {
                Prologue { norm: Some(norm), ..Prologue::of(value, Source::Plain, op) }
            }
            Op::Activate { activation, .. } => Prologue::of(value, Source::Activated(activation), op),
            Op::Gated { activation, .. } => Prologue::of(value, Source::Gated { activation, up_start: 0 }, op),
            Op::GateGrad { activation, .. } => Prologue::of(value, Source::GateGrad(activation), op),
            Op::UpGrad { activation, .. } => Prologue::of(value, Source::UpGrad(activation), op),
            // A joined matrix takes no epilogue.
            Op::Scale { x, factor } if self.joined_linears(x).is_some() => Prologue::of(value, Source::Scaled(factor), op),
            _ => return Prologue::plain(value),
        };
        self.bypass(value, readers);
        input
    }

    /// The gradients of a matrix's segments, as one input.
    fn side_by_side(&mut self, dys: &[Value]) -> Prologue {
        if let [dy] = *dys {
            return self.input(dy, 1);
        }
        if let [of_gate, of_up] = *dys
            && let op @ &Op::GateGrad { activation, .. } = &self.graph[of_gate].op
            && matches!(self.graph[of_up].op, Op::UpGrad { activation: same, .. } if same == activation)
            && self.graph[of_up].op.inputs() == op.inputs()
        {
            dys.iter().for_each(|&dy| self.bypass(dy, 1));
            return Prologue::of(of_gate, Source::GatedGrads(activation), op);
        }
        Prologue { source: Source::Joined, reads: dys.to_vec(), ..Prologue::plain(dys[0]) }
    }

    fn find(&self, is_it: impl Fn(&Op) -> bool) -> Option<Value> {
        self.graph.values().find(|(_, node)| is_it(&node.op)).map(|(value, _)| value)
    }
}

/// `dy xᵀ` for one weight, with the sum of `dy` for its bias if that is trained.
struct Outer {
    segment: Segment,
    dy: Value,
    x: Value,
    ops: Vec<Value>,
}
