//! The ops that training adds to those of inference, or runs in its own way.

use super::{attention::TrainAttention, cross_entropy::CrossEntropy, optimizer::Optimizer};
use crate::{
    cpu::{
        interpreter::{Interpreter, entry},
        linear::{LinearGrad, MatrixGrad},
        pool::Workers,
        recurrent,
        rowwise::Rowwise,
        simd::dispatch,
        weights::Matrix,
    },
    graph::{Batch, Node, Op, Step, Term, Value},
};
use anyhow::Result;

/// Columns of a gradient that a thread sums rows into.
const COLUMNS: usize = 128;

/// One pass over a batch.
pub struct Ops<'a> {
    pub batch: &'a Batch,
    /// The batch as the forward ops see it: a span for each sequence.
    pub step: &'a Step,
    pub attention: &'a mut TrainAttention,
    pub optimizer: &'a mut Optimizer,
    /// Whether gradients are wanted.
    pub backward: bool,
    pub loss: f32,
    /// Each row's part of `loss`.
    pub losses: &'a mut [f32],
}

impl Ops<'_> {
    pub fn run(&mut self, interpreter: &mut Interpreter, value: Value, y: &mut [f32]) -> Result<()> {
        let Interpreter { nodes, weights, workers, values, staging, .. } = interpreter;
        let (Node { op, width, .. }, input) = (&nodes[value.0], |x: Value| values.get(x));
        match *op {
            Op::Attention { .. } | Op::AttentionGrad { .. } => self.attention.run(interpreter, self.step, value, y),
            Op::CrossEntropy { x, head, soft_cap } => {
                let (dx, gradient) = if self.backward { (Some(y), self.optimizer.gradient(head)) } else { (None, None) };
                self.loss = CrossEntropy {
                    x: input(x),
                    head: weights.matrix(head),
                    soft_cap,
                    batch: self.batch,
                    losses: self.losses,
                    dx,
                    gradient,
                }
                .run(workers, staging);
            }
            Op::LinearGrad { dy, weight } => LinearGrad { dy: input(dy), weight: weights.matrix(weight) }.run(workers, y),
            Op::NormGrad { dy, x, norm } => {
                Rowwise::NormGrad { dy: input(dy), x: input(x), norm, gain: norm.gain.map(|gain| weights.vector(gain)) }
                    .run(workers, y, *width);
            }
            Op::ActivateGrad { dy, x, activation } => {
                Rowwise::ActivateGrad { dy: input(dy), x: input(x), activation }.run(workers, y, *width)
            }
            Op::GateGrad { dy, gate, up, activation } => {
                Rowwise::GateGrad { dy: input(dy), gate: input(gate), up: input(up), activation }.run(workers, y, *width);
            }
            Op::UpGrad { dy, gate, up, activation } => {
                Rowwise::UpGrad { dy: input(dy), gate: input(gate), up: input(up), activation }.run(workers, y, *width);
            }
            Op::HeadDots { a, b } => {
                Rowwise::HeadDots { a: input(a), b: input(b), size: nodes[a.0].width / width }.run(workers, y, *width);
            }
            Op::Accumulate { weight, term } => {
                let gradient = self.optimizer.gradient(weight).expect("only trained weights accumulate");
                accumulate(interpreter, value, self.step, term, gradient);
            }
            Op::Recurrent(_) => recurrent::run(interpreter, value, self.step, None, y),
            _ => return interpreter.forward(value, self.step, y),
        }
        Ok(())
    }
}

fn accumulate(interpreter: &mut Interpreter, value: Value, step: &Step, term: Term, gradient: &mut [f32]) {
    let Interpreter { nodes, workers, values, staging, ids, .. } = interpreter;
    match term {
        Term::Outer { dy, x } => {
            let x = Matrix::of_floats(values.get(x), nodes[x.0].width);
            MatrixGrad { dy: values.get(dy), x }.run(workers, staging.get_mut(), gradient);
        }
        Term::Sum { dy } => add_rows(workers, values.get(dy), gradient.len(), |_| 0, gradient),
        Term::Gain { dy, x, norm } => {
            let terms = &mut staging.get_mut()[..values.get(x).len()];
            Rowwise::GainTerm { dy: values.get(dy), x: values.get(x), norm }.run(workers, terms, nodes[x.0].width);
            add_rows(workers, terms, norm.size, |_| 0, gradient);
        }
        Term::Experts(term) => interpreter.accumulate_by_expert(value, term, gradient),
        Term::Taps { dsum, x, conv } => recurrent::add_taps_grad(workers, step, conv, [dsum, x].map(|x| values.get(x)), gradient),
        Term::Scatter { dy, by } => {
            add_rows(workers, values.get(dy), nodes[dy.0].width, |row| entry(by, step, ids, row), gradient)
        }
    }
}

/// Adds each row of `terms` to the row of `gradient` that `target` names, in order.
fn add_rows(workers: &mut Workers, terms: &[f32], width: usize, target: impl Fn(usize) -> usize + Sync, gradient: &mut [f32]) {
    let Workers { level, pool } = workers;
    pool.tiles(gradient, width, [gradient.len() / width, COLUMNS], |mut tile, _| {
        let first = tile.cols().start;
        dispatch!(*level, _simd => for (row, terms) in terms.chunks(width).enumerate() {
            tile.row(target(row)).iter_mut().zip(&terms[first..]).for_each(|(sum, term)| *sum += term);
        });
    });
}
