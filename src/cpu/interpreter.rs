//! Runs a graph one op at a time. Inference and training share it, and each supplies its own attention.

use super::{
    buffer::Buffer,
    plan::Plan,
    pool::{Pool, Workers},
    products::Products,
    rope::RopeTables,
    rowwise::Rowwise,
    token_history::locate,
    weights::Weights,
};
use crate::graph::{Cost, Graph, Lane, Lookup, Lora, Node, Op, Rows, Settings, Stats, Step, Term, Timing, Value, Weight};
use anyhow::{Result, bail};
use fearless_simd::Level;
use std::{ops::Range, time::Instant};

/// A hook that sees an op's result as `[rows, width]`, and may change it.
pub type After<'a> = &'a mut dyn FnMut(Value, &mut [f32]) -> Result<()>;

pub struct Interpreter {
    pub settings: Settings,
    pub nodes: Vec<Node>,
    pub weights: Weights,
    pub workers: Workers,
    pub values: Values,
    pub staging: Buffer,
    pub products: Products,
    /// The latest step's token for each row.
    pub ids: Vec<u32>,
    rope_tables: RopeTables,
    /// The number of query-key pairs in the latest step, for profiles.
    pairs: usize,
    pub stats: Stats,
    pub timings: Vec<Timing>,
}

/// The ops' results for the latest step.
pub struct Values {
    /// The buffer of each value.
    buffer_of: Vec<usize>,
    /// The floats in each value.
    lengths: Vec<usize>,
    /// A buffer is `None` while an op writes to it.
    buffers: Vec<Option<Buffer>>,
}

impl Values {
    pub fn get(&self, value: Value) -> &[f32] {
        &self.buffers[self.buffer_of[value.0]].as_ref().expect("no op writes to its own input").get()[..self.lengths[value.0]]
    }

    /// Takes a value's buffer out to be written, and returns it with the number of floats in the value.
    pub fn take(&mut self, value: Value) -> (Buffer, usize) {
        (self.buffers[self.buffer_of[value.0]].take().expect("an earlier step panicked"), self.lengths[value.0])
    }

    pub fn put_back(&mut self, value: Value, buffer: Buffer) {
        self.buffers[self.buffer_of[value.0]] = Some(buffer);
    }
}

impl Interpreter {
    /// Each of the `threads` gets `scratch` bytes.
    pub fn new(graph: &Graph, settings: &Settings, plan: &Plan, level: Level, threads: usize, scratch: usize) -> Result<Self> {
        let layers = graph.nodes().chunk_by(|a, b| a.layer == b.layer).filter(|ops| ops[0].layer.is_some());
        let weights = Weights::new(graph)?;
        Ok(Self {
            settings: settings.clone(),
            nodes: graph.nodes().to_vec(),
            products: Products::new(graph, &weights, threads, plan.lora)?,
            weights,
            workers: Workers { level, pool: Pool::new(threads, scratch)? },
            values: Values {
                buffer_of: plan.buffer_of.clone(),
                lengths: vec![0; graph.nodes().len()],
                buffers: plan.buffers.iter().map(|&bytes| Buffer::new(bytes).map(Some)).collect::<Result<_>>()?,
            },
            staging: Buffer::new(plan.staging)?,
            ids: Vec::with_capacity(settings.rows),
            rope_tables: RopeTables::default(),
            pairs: 0,
            stats: Stats {
                bytes: 0,
                allocations: plan.buffers.len() as u64,
                dispatches: graph.nodes().len(),
                layer_dispatches: layers.map(<[_]>::len).max().unwrap_or(0),
            },
            timings: Vec::new(),
        })
    }

    /// Sizes every value for the step's rows.
    pub fn begin(&mut self, step: &Step) {
        self.rope_tables.forget();
        self.products.forget();
        self.pairs = step.pairs();
        for (length, node) in self.values.lengths.iter_mut().zip(&self.nodes) {
            *length = step.count(node.rows) * node.width;
        }
    }

    /// Lets `op` fill a value, then shows it to `after`.
    pub fn compute(&mut self, value: Value, after: After, op: impl FnOnce(&mut Self, &mut [f32]) -> Result<()>) -> Result<()> {
        let (mut buffer, length) = self.values.take(value);
        let y = &mut buffer.get_mut()[..length];
        let result = self.timed(self.nodes[value.0].op.name(), |interpreter| op(interpreter, y)).and_then(|()| after(value, y));
        self.values.put_back(value, buffer);
        self.count(|interpreter| interpreter.cost(value));
        result
    }

    /// Runs any forward op but attention.
    pub fn forward(&mut self, value: Value, step: &Step, y: &mut [f32]) -> Result<()> {
        let Node { ref op, width, rows, .. } = self.nodes[value.0];
        let (input, vector) = (|x: Value| self.values.get(x), |weight: Weight| self.weights.vector(weight));
        let workers = &mut self.workers;
        match *op {
            _ if rows == Rows::Picks && step.picks.is_empty() => {}
            Op::Embed { table, by } => {
                let table = self.weights.matrix(table);
                for (row, y) in y.chunks_mut(width).enumerate() {
                    let index = entry(by, step, &self.ids, row);
                    table.dtype.decode(table.slice(index..index + 1).bytes, y);
                }
            }
            Op::Linear { .. } => self.run_linear(value, y),
            Op::Norm { x, norm } => {
                Rowwise::Norm { x: input(x), norm, gain: norm.gain.map(vector), bias: norm.bias.map(vector) }
                    .run(workers, y, width);
            }
            Op::Rope { x, ref rope } => self.rope_tables.rotate(workers, step, rope, input(x), y),
            Op::Activate { x, activation } => Rowwise::Activate { x: input(x), activation }.run(workers, y, width),
            Op::Gated { gate, up, activation } => {
                Rowwise::Gated { gate: input(gate), up: input(up), activation }.run(workers, y, width)
            }
            Op::Add { a, b } => Rowwise::Add { a: input(a), b: input(b) }.run(workers, y, width),
            Op::Scale { x, factor } => Rowwise::Scale { x: input(x), factors: &[factor] }.run(workers, y, width),
            Op::ScaleBy { x, weight } => Rowwise::Scale { x: input(x), factors: vector(weight) }.run(workers, y, width),
            Op::Columns { x, map } => {
                Rowwise::Columns { x: input(x), x_width: self.nodes[x.0].width, map }.run(workers, y, width)
            }
            Op::SelectRows { x } => {
                for (pick, y) in step.picks.iter().zip(y.chunks_mut(width)) {
                    y.copy_from_slice(&input(x)[pick.row * width..][..width]);
                }
            }
            Op::Experts(op) => self.run_expert(value, op, y),
            Op::Pool { x, pooling } => {
                for (pick, y) in step.picks.iter().zip(y.chunks_mut(width)) {
                    let rows = pooling.rows(pick.row, locate(step, pick.row).1);
                    y.fill(0.0);
                    rows.clone().for_each(|row| y.iter_mut().zip(&input(x)[row * width..]).for_each(|(y, x)| *y += x));
                    y.iter_mut().for_each(|y| *y /= rows.len() as f32);
                }
            }
            _ => bail!("{} runs only in training", op.name()),
        }
        Ok(())
    }

    pub fn timed<T>(&mut self, name: &str, work: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.settings.profile.then(Instant::now);
        let result = work(self);
        self.timings.extend(start.map(|start| Timing {
            duration: start.elapsed(),
            name: name.into(),
            lane: Lane::Device,
            start,
            cost: Cost::default(),
        }));
        result
    }

    /// Sets the bytes and operations of the latest timing, if profiling is on.
    pub fn count(&mut self, cost: impl FnOnce(&Self) -> Cost) {
        if let Some(timing) = self.timings.pop() {
            self.timings.push(Timing { cost: cost(self), ..timing });
        }
    }

    fn cost(&self, value: Value) -> Cost {
        let (op, length) = (&self.nodes[value.0].op, |x: Value| self.values.lengths[x.0]);
        let (width, size) = (|x: Value| self.nodes[x.0].width, |weight: Weight| self.weights.matrix(weight).bytes.len());
        // `bytes` is what the op reads and writes besides its inputs and its result.
        let (bytes, multiplications) = match *op {
            _ if length(value) == 0 && width(value) > 0 => return Cost::default(),
            Op::SelectRows { .. } => return Cost { bytes: 8 * length(value) as u64, flops: 0 },
            Op::Linear { x, weight, lora: Some(Lora { a, b, .. }), .. } => {
                let is_same = |op: &Op| matches!(*op, Op::Linear { x: input, lora: Some(lora), .. } if (input, lora.a) == (x, a));
                let computes_low_rank = usize::from(!is_same(&self.nodes[value.0 - 1].op));
                let thin = (computes_low_rank * length(x) + length(value)) * self.weights.matrix(a).rows;
                (size(weight) + computes_low_rank * size(a) + size(b), length(x) * width(value) + thin)
            }
            Op::Linear { x, weight, .. } | Op::LinearGrad { dy: x, weight } => (size(weight), length(x) * width(value)),
            Op::CrossEntropy { x, head, .. } => (4 * size(head), 3 * length(x) * self.weights.matrix(head).rows),
            Op::Accumulate { weight, term: Term::Outer { dy, x } } => (2 * size(weight), length(dy) * width(x)),
            Op::Attention { q, .. } => (0, 2 * self.pairs * width(q)),
            Op::AttentionGrad { dy, .. } => (0, 2 * self.pairs * width(dy)),
            Op::Experts(op) => self.expert_cost(value, op).unwrap_or_default(),
            _ => (0, 0),
        };
        let floats: usize = op.inputs().into_iter().chain([value]).map(length).sum();
        Cost { bytes: (bytes + 4 * floats) as u64, flops: 2 * multiplications as u64 }
    }
}

/// Where some `rows` of a step lie in a value that has a row for each token.
pub fn part(value: &[f32], step: &Step, rows: &Range<usize>) -> Range<usize> {
    let width = value.len() / step.tokens.len();
    rows.start * width..rows.end * width
}

/// The row of an embedding table that a row of the step looks up.
pub fn entry(by: Lookup, step: &Step, ids: &[u32], row: usize) -> usize {
    match by {
        Lookup::Token => ids[row] as usize,
        Lookup::Position => locate(step, row).1,
        Lookup::TokenType => 0,
    }
}
