//! The recurrent ops. Each sequence of a step is run by itself, on all threads.

mod block;
mod conv;
mod delta;
mod delta_grad;

use super::{
    buffer::Buffer,
    interpreter::{Interpreter, part},
};
use crate::graph::{Conv, DeltaRule, Graph, Op, Recurrent, Span, StateSlots, Step, Value};
use anyhow::Result;
use conv::{Convolution, Output};
use delta::Delta;
use delta_grad::{DeltaGrads, gather};
use std::collections::HashMap;

/// The state slots of each recurrent op.
pub struct States(HashMap<Value, Buffer>);

impl States {
    pub fn new(graph: &Graph, slots: usize) -> Result<Self> {
        ops(graph).map(|(value, op)| Ok((value, Buffer::new(4 * slots * state_floats(op))?))).collect::<Result<_>>().map(Self)
    }

    /// One sequence's state, in all ops.
    pub fn slot_bytes(graph: &Graph) -> usize {
        ops(graph).map(|(_, op)| 4 * state_floats(op)).sum()
    }

    /// The span's `to` slot, filled with the state before the span.
    fn begin(&mut self, value: Value, floats: usize, span: &Span) -> &mut [f32] {
        let (slots, StateSlots { from, to }) = (self.0.get_mut(&value).expect("every op has its slots").get_mut(), span.state);
        let [from, to] = [from, to].map(|slot| slot as usize * floats);
        if span.position == 0 {
            slots[to..][..floats].fill(0.0);
        } else if from != to {
            slots.copy_within(from..from + floats, to);
        }
        &mut slots[to..][..floats]
    }
}

fn ops(graph: &Graph) -> impl Iterator<Item = (Value, Recurrent)> {
    graph.values().filter_map(|(value, node)| if let Op::Recurrent(op) = node.op { Some((value, op)) } else { None })
}

fn state_floats(op: Recurrent) -> usize {
    match op {
        Recurrent::Conv { conv, .. } => Convolution::state_floats(conv),
        Recurrent::DeltaRule { rule, .. } => Delta::state_floats(rule.heads),
        _ => 0,
    }
}

/// The scratch bytes that each thread needs, for sequences of up to `longest` tokens.
pub fn scratch_bytes(op: Recurrent, longest: usize) -> usize {
    match op {
        Recurrent::Conv { conv, .. } => Convolution::scratch_bytes(conv),
        Recurrent::DeltaRule { rule, .. } => Delta::scratch_bytes(rule.heads),
        Recurrent::DeltaRuleGrads { rule, .. } => DeltaGrads::scratch_bytes(rule.heads, longest),
        _ => 0,
    }
}

/// Runs the recurrent op `value`. Training has no `states`.
pub fn run(interpreter: &mut Interpreter, value: Value, step: &Step, mut states: Option<&mut States>, y: &mut [f32]) {
    let Interpreter { nodes, weights, workers, values, .. } = interpreter;
    let Op::Recurrent(op) = nodes[value.0].op else { unreachable!("the op is recurrent") };
    for span in &step.spans {
        let (input, at) = (|x: Value| &values.get(x)[part(values.get(x), step, &span.rows)], part(y, step, &span.rows));
        let y = &mut y[at];
        let state = states.as_mut().map(|states| states.begin(value, state_floats(op), span)).unwrap_or_default();
        let convolution = |x, conv: Conv| Convolution { conv, weight: weights.vector(conv.weight), x: input(x) };
        let delta = |inputs: [Value; 3], DeltaRule { heads, a_log, dt_bias }| {
            let [qkv, b, a] = inputs.map(input);
            Delta { heads, a_log: weights.vector(a_log), dt_bias: weights.vector(dt_bias), qkv, b, a }
        };
        match op {
            Recurrent::Conv { x, conv } => convolution(x, conv).run(workers, Output::Forward, state, y),
            Recurrent::ConvSumGrad { dy, x, conv } => {
                convolution(x, conv).run(workers, Output::SumGrad { dy: input(dy) }, state, y)
            }
            Recurrent::ConvGrad { dy, dsum, x, conv } => {
                convolution(x, conv).run(workers, Output::InputGrad { dy: input(dy), dsum: input(dsum) }, state, y);
            }
            Recurrent::DeltaRule { inputs, rule } => delta(inputs, rule).run(workers, span.position, state, y),
            Recurrent::DeltaRuleGrads { dy, inputs, rule } => {
                DeltaGrads { delta: delta(inputs, rule), dy: input(dy) }.run(workers, y)
            }
            Recurrent::DeltaRuleGrad { of, grads, heads } => gather(workers, heads, of, input(grads), y),
        }
    }
}

/// Adds a batch's [`crate::graph::Term::Taps`] to `gradient`.
pub fn add_taps_grad(workers: &mut super::Workers, step: &Step, conv: Conv, [dsum, x]: [&[f32]; 2], gradient: &mut [f32]) {
    for span in &step.spans {
        let [dsum, x] = [dsum, x].map(|all| &all[part(all, step, &span.rows)]);
        Convolution { conv, weight: &[], x }.add_taps_grad(workers, dsum, gradient);
    }
}
