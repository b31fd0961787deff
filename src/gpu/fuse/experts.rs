//! The tasks of a mixture of experts.

use super::{Epilogue, Fuser, Fusion, Prologue};
use crate::{
    gpu::matrix::{Matrix, Order, Segment},
    graph::{Activation, ExpertOp, ExpertTerm, Op, Routing, Term, Value, Weight},
};

pub enum ExpertWork {
    Project {
        input: Prologue,
        choice: Value,
        matrix: Matrix,
        output: Epilogue,
    },
    /// A product and the weighted sum of its pairs.
    ProjectAndCombine {
        x: Value,
        routing: Routing,
        matrix: Matrix,
        output: Epilogue,
    },
    /// The sum of each token's pairs, which only a routing weights.
    Combine {
        y: Value,
        routing: Option<Routing>,
        output: Epilogue,
    },
    InputGrad {
        dy: Prologue,
        choice: Value,
        matrix: Matrix,
        output: Epilogue,
    },
    WeightGrad {
        dy: Prologue,
        x: Prologue,
        choice: Value,
        matrix: Matrix,
    },
    BiasGrad {
        dy: Value,
        choice: Value,
        bias: Weight,
    },
    /// An op that takes no prologue and no epilogue.
    Alone(ExpertOp),
}

impl Fuser<'_> {
    /// The work of `value`, if it is a mixture's.
    pub(super) fn expert_work(&mut self, value: Value) -> Option<ExpertWork> {
        Some(match self.graph[value].op {
            Op::Experts(op) => self.expert_ending_in(op, Epilogue::PLAIN).unwrap_or(ExpertWork::Alone(op)),
            Op::Gated { gate, up, activation } => self.gated_experts(gate, up, activation)?,
            Op::Accumulate { weight, term: Term::Experts(ExpertTerm::Outer { dy, x, choice }) } => {
                ExpertWork::WeightGrad { dy: self.input(dy, 1), x: self.input(x, 1), choice, matrix: Matrix::of(weight) }
            }
            Op::Accumulate { weight, term: Term::Experts(ExpertTerm::Sum { dy, choice }) } => {
                ExpertWork::BiasGrad { dy, choice, bias: weight }
            }
            _ => return None,
        })
    }

    /// The work of `op`, if it takes an epilogue.
    pub(super) fn expert_ending_in(&mut self, op: ExpertOp, output: Epilogue) -> Option<ExpertWork> {
        Some(match op {
            ExpertOp::Linear { x, choice, weight, bias } => {
                ExpertWork::Project { input: self.input(x, 1), choice, matrix: alternating([Segment { weight, bias }]), output }
            }
            ExpertOp::Combine { y, routing } => match self.private_linear(y) {
                Some((x, choice, segment)) if choice == routing.choice && self.graph[x].rows == self.graph[y].rows => {
                    self.absorbed[y.0] = true;
                    ExpertWork::ProjectAndCombine { x, routing, matrix: alternating([segment]), output }
                }
                _ => ExpertWork::Combine { y, routing: Some(routing), output },
            },
            ExpertOp::Sum { y } => ExpertWork::Combine { y, routing: None, output },
            ExpertOp::LinearGrad { dy, choice, weight } => {
                ExpertWork::InputGrad { dy: self.input(dy, 1), choice, matrix: Matrix::of(weight), output }
            }
            _ => return None,
        })
    }

    /// Joins the gate and up matrices, if they have one input and one type.
    fn gated_experts(&mut self, gate: Value, up: Value, activation: Activation) -> Option<ExpertWork> {
        let ((x, choice, first), (same_x, same_choice, second)) = (self.private_linear(gate)?, self.private_linear(up)?);
        if (x, choice, self.graph[first.weight].dtype()) != (same_x, same_choice, self.graph[second.weight].dtype()) {
            return None;
        }
        (self.absorbed[gate.0], self.absorbed[up.0]) = (true, true);
        let (matrix, output) = (alternating([first, second]), Epilogue::Gated(activation));
        Some(ExpertWork::Project { input: self.input(x, 2), choice, matrix, output })
    }

    /// The input, the choice and the weights of a linear op by expert, if only the task in the making will ever read its result.
    fn private_linear(&self, value: Value) -> Option<(Value, Value, Segment)> {
        let &Op::Experts(ExpertOp::Linear { x, choice, weight, bias }) = self.private(value, 1)? else { return None };
        (self.fusion == Fusion::Inference).then_some((x, choice, Segment { weight, bias }))
    }
}

fn alternating<const N: usize>(segments: [Segment; N]) -> Matrix {
    Matrix { segments: segments.into(), order: Order::Alternating }
}
