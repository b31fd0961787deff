//! The linear ops of a graph. Neighbours that multiply the same input are *siblings*, and the first does all their products
//! in one job. Each op still has its own result, with the bits that it would have alone.

use super::{
    buffer::Buffer,
    experts,
    interpreter::Interpreter,
    linear::{Linear, first_weights, run_together},
    pool::Addresses,
    weights::Weights,
};
use crate::graph::{ExpertOp, Graph, Lora, Node, Op, Value, Weight};
use anyhow::Result;
use std::ops::Range;

/// The most products in a job. It bounds the staging memory.
const MAX_SIBLINGS: usize = 4;

pub struct Products {
    /// For the first of some siblings, how many there are. It is 0 for every other value.
    counts: Vec<usize>,
    /// For the same ops, the weights that each thread begins the next such job with, unless a router chooses those.
    next: Vec<Vec<Addresses>>,
    /// The two products of a linear op's LoRA.
    lora: Buffer,
    /// The A and the input whose product starts `lora`. The parts of a fused matrix share that product.
    low_rank_of: Option<(Weight, Value)>,
}

/// The operands of a linear op, or of one whose matrix is an expert's.
struct Operands {
    x: Value,
    choice: Option<Value>,
    weight: Weight,
    bias: Option<Weight>,
}

impl Operands {
    fn of(node: &Node) -> Option<Self> {
        match node.op {
            Op::Linear { x, weight, bias, .. } => Some(Self { x, choice: None, weight, bias }),
            Op::Experts(ExpertOp::Linear { x, choice, weight, bias }) => Some(Self { x, choice: Some(choice), weight, bias }),
            _ => None,
        }
    }
}

/// The ops that run together with `value`, itself included.
pub fn siblings(nodes: &[Node], value: Value) -> Range<usize> {
    let inputs = |node: &Node| Operands::of(node).map(|operands| (operands.x, operands.choice));
    let own = inputs(&nodes[value.0]);
    let is_alike = |node: &&Node| own.is_some() && inputs(node) == own;
    let first = value.0 - nodes[..value.0].iter().rev().take_while(is_alike).count() % MAX_SIBLINGS;
    first..first + nodes[first..].iter().take(MAX_SIBLINGS).take_while(is_alike).count().max(1)
}

impl Products {
    /// `lora` is the bytes of the products of a LoRA.
    pub fn new(graph: &Graph, weights: &Weights, threads: usize, lora: usize) -> Result<Self> {
        let nodes = graph.nodes();
        let jobs = graph.values().filter(|(_, node)| Operands::of(node).is_some()).map(|(value, _)| siblings(nodes, value));
        let (mut jobs, mut counts, mut next) = (Vec::from_iter(jobs), vec![0; nodes.len()], vec![Vec::new(); nodes.len()]);
        jobs.dedup();
        // The last job of a step is followed by the first of the next step.
        for (job, following) in jobs.iter().zip(jobs.iter().cycle().skip(1)) {
            let plain = nodes[following.clone()].iter().filter_map(Operands::of).filter(|operands| operands.choice.is_none());
            let matrices = Vec::from_iter(plain.map(|operands| weights.matrix(operands.weight)));
            (counts[job.start], next[job.start]) = (job.len(), first_weights(&matrices, threads));
        }
        Ok(Self { counts, next, lora: Buffer::new(lora)?, low_rank_of: None })
    }

    /// Each step has inputs of its own.
    pub fn forget(&mut self) {
        self.low_rank_of = None;
    }
}

impl Interpreter {
    /// Runs a linear op. One with experts must have a single token, whose experts are then just more matrices.
    pub fn run_linear(&mut self, value: Value, y: &mut [f32]) {
        if self.products.counts[value.0] > 0 {
            self.multiply_siblings(value, y);
        }
        if let Op::Linear { x, lora: Some(lora), .. } = self.nodes[value.0].op {
            self.add_lora(x, lora, y);
        }
    }

    fn multiply_siblings(&mut self, first: Value, y: &mut [f32]) {
        let Self { nodes, weights, workers, values, staging, products, settings, .. } = self;
        let later = (first.0 + 1..first.0 + products.counts[first.0]).map(Value);
        let mut buffers = Vec::from_iter(later.clone().map(|value| values.take(value)));
        let results = [y].into_iter().chain(buffers.iter_mut().map(|(buffer, length)| &mut buffer.get_mut()[..*length]));
        let mut ops = Vec::new();
        for (node, y) in nodes[first.0..].iter().zip(results) {
            let Operands { x, weight, bias, .. } = Operands::of(node).expect("siblings are linear ops");
            let all = Linear { x: values.get(x), weight: weights.matrix(weight), bias: bias.map(|bias| weights.vector(bias)) };
            match experts::product(nodes, node) {
                None => ops.push((all, y)),
                Some((shape, choice)) => {
                    // The input has a row for each expert, or one for all.
                    let pairs = values.get(choice).iter().zip(all.x.chunks(shape.cols).cycle());
                    let linears = pairs.map(|(&expert, x)| shape.of_expert(expert as usize, Linear { x, ..all }));
                    ops.extend(linears.zip(y.chunks_mut(shape.out)));
                }
            }
        }
        run_together(workers, settings.math, staging.get_mut(), &mut ops, &products.next[first.0]);
        later.zip(buffers).for_each(|(value, (buffer, _))| values.put_back(value, buffer));
    }

    fn add_lora(&mut self, x: Value, Lora { a, b, scale }: Lora, y: &mut [f32]) {
        let Self { weights, workers, values, staging, products, settings, .. } = self;
        let mut linear = |x: &[f32], weight: Weight, y: &mut [f32]| {
            Linear { x, weight: weights.matrix(weight), bias: None }.run(workers, settings.math, staging.get_mut(), y);
        };
        let (low_rank, rest) = products.lora.get_mut().split_at_mut(y.len() / weights.matrix(b).rows * weights.matrix(a).rows);
        let delta = &mut rest[..y.len()];
        if products.low_rank_of.replace((a, x)) != Some((a, x)) {
            linear(values.get(x), a, low_rank);
            low_rank.iter_mut().for_each(|low_rank| *low_rank *= scale);
        }
        linear(low_rank, b, delta);
        y.iter_mut().zip(delta).for_each(|(y, delta)| *y += *delta);
    }
}
