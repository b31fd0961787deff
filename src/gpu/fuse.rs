//! Groups the graph's ops into tasks that each make one trip through memory. What cannot fuse runs alone.

use super::matrix::{Matrix, Order, Segment};
use crate::graph::{Graph, Heads, Lookup, Norm, Op, Pairing, Rope, Value, Weight};

pub struct Task {
    /// The last op that it covers.
    pub value: Value,
    pub work: Work,
}

pub enum Work {
    /// The op by itself.
    Alone,
    Embed {
        table: Matrix,
        by: Lookup,
        output: Output,
    },
    Project {
        input: Input,
        matrix: Matrix,
        output: Output,
    },
    /// A prologue and an epilogue with nothing between them.
    Rows {
        input: Input,
        output: Output,
    },
    Gate {
        gate: Value,
        up: Value,
    },
    Rope {
        x: Value,
        rope: Rope,
    },
    /// Writes the queries and the cache for an `Attend`, where no `Project` does.
    Stage {
        qkv: [Value; 3],
        heads: Heads,
    },
    Attend {
        heads: Heads,
    },
}

/// A prologue: `norm(select(x))`.
#[derive(Clone, Copy)]
pub struct Input {
    pub x: Value,
    pub select: bool,
    pub norm: Option<Norm>,
}

/// An epilogue.
pub enum Output {
    Store { gelu: bool, residual: Option<Value> },
    Gated,
    Heads { heads: Heads, rope: Option<Rope> },
}

impl Input {
    pub fn plain(x: Value) -> Self {
        Self { x, select: false, norm: None }
    }
}

impl Output {
    pub const PLAIN: Self = Self::Store { gelu: false, residual: None };
}

/// The tasks in the order that they run. Without `fuse`, each op is its own.
pub fn tasks(graph: &Graph, fuse: bool) -> Vec<Task> {
    let mut uses = vec![0; graph.nodes().len()];
    graph.nodes().iter().flat_map(|node| node.op.inputs()).for_each(|input| uses[input.0] += 1);
    let mut fuser = Fuser { graph, fuse, absorbed: vec![false; uses.len()], uses };

    // Patterns are matched from their last op, where all their inputs are ready.
    let mut tasks = Vec::new();
    for (value, node) in graph.values().rev() {
        if !fuser.absorbed[value.0] {
            if let Op::Attention { heads, .. } = node.op {
                tasks.push(Task { value, work: Work::Attend { heads } });
            }
            tasks.push(Task { value, work: fuser.work(value) });
        }
    }
    tasks.reverse();
    tasks
}

struct Fuser<'a> {
    graph: &'a Graph,
    fuse: bool,
    uses: Vec<usize>,
    absorbed: Vec<bool>,
}

impl<'a> Fuser<'a> {
    fn work(&mut self, value: Value) -> Work {
        match self.graph[value].op {
            Op::Classify { .. }
            | Op::LinearGrad { .. }
            | Op::NormGrad { .. }
            | Op::GeluGrad { .. }
            | Op::GateGrad { .. }
            | Op::HeadDots { .. }
            | Op::AttentionGrad { .. }
            | Op::Accumulate { .. } => Work::Alone,
            Op::Embed { table, by } => embed(table, by, Output::PLAIN),
            Op::Linear { x, weight, bias } => Work::Project {
                input: self.input(x, 1),
                matrix: Matrix::alternating(&[Segment { weight, bias }]),
                output: Output::PLAIN,
            },
            Op::Norm { x, norm } => {
                Work::Rows { input: Input { norm: Some(norm), ..self.selection(x, 1) }, output: Output::PLAIN }
            }
            Op::SelectRows { x } => Work::Rows { input: Input { select: true, ..Input::plain(x) }, output: Output::PLAIN },
            Op::Gelu { x } => self.finish(x, Output::Store { gelu: true, residual: None }),
            Op::Add { a, b } => {
                // The later one is the update, and the earlier the stream that it is added to.
                self.finish(a.max(b), Output::Store { gelu: false, residual: Some(a.min(b)) })
            }
            Op::GatedSilu { gate, up } => match self.linears(&[gate, up], Order::Alternating) {
                Some((input, matrix)) => Work::Project { input, matrix, output: Output::Gated },
                None => Work::Gate { gate, up },
            },
            Op::Rope { x, ref rope } => Work::Rope { x, rope: rope.clone() },
            Op::Attention { q, k, v, heads } => self.qkv(q, k, v, heads).unwrap_or(Work::Stage { qkv: [q, k, v], heads }),
        }
    }

    /// The op behind `value`, if nothing but the task in the making reads it, `readers` times.
    fn private(&self, value: Value, readers: usize) -> Option<&'a Op> {
        (self.fuse && self.uses[value.0] == readers).then(|| &self.graph[value].op)
    }

    /// Hangs an epilogue on the op that makes `x`.
    fn finish(&mut self, x: Value, output: Output) -> Work {
        if let Some(&Op::Embed { table, by }) = self.private(x, 1) {
            self.absorbed[x.0] = true;
            return embed(table, by, output);
        }
        match self.linears(&[x], Order::Alternating) {
            Some((input, matrix)) => Work::Project { input, matrix, output },
            None => Work::Rows { input: Input::plain(x), output },
        }
    }

    fn qkv(&mut self, q: Value, k: Value, v: Value, heads: Heads) -> Option<Work> {
        let (linears, rope) = match (self.private(q, 1)?, self.private(k, 1)?) {
            (Op::Rope { x: q, rope }, Op::Rope { x: k, rope: same }) if rope == same && rope.head_size() == heads.size => {
                ([*q, *k, v], Some(rope.clone()))
            }
            _ => ([q, k, v], None),
        };
        let pairing = rope.as_ref().map_or(Pairing::Interleaved, |rope| rope.pairing);
        let (input, matrix) = self.linears(&linears, Order::Heads { size: heads.size, pairing })?;
        (self.absorbed[q.0], self.absorbed[k.0]) = (true, true);
        Some(Work::Project { input, matrix, output: Output::Heads { heads, rope } })
    }

    /// Joins linears that share their input and their weight type into one matrix.
    fn linears(&mut self, values: &[Value], order: Order) -> Option<(Input, Matrix)> {
        let linear = |&value: &Value| match *self.private(value, 1)? {
            Op::Linear { x, weight, bias } => Some(((x, self.graph[weight].dtype()), Segment { weight, bias })),
            _ => None,
        };
        let (kinds, segments): (Vec<_>, Vec<_>) = values.iter().map(linear).collect::<Option<_>>()?;
        if kinds.iter().any(|&kind| kind != kinds[0]) {
            return None;
        }
        values.iter().for_each(|value| self.absorbed[value.0] = true);
        Some((self.input(kinds[0].0, values.len()), Matrix { segments, order }))
    }

    fn input(&mut self, value: Value, readers: usize) -> Input {
        let Some(&Op::Norm { x, norm }) = self.private(value, readers) else { return self.selection(value, readers) };
        self.absorbed[value.0] = true;
        Input { norm: Some(norm), ..self.selection(x, 1) }
    }

    fn selection(&mut self, value: Value, readers: usize) -> Input {
        let Some(&Op::SelectRows { x }) = self.private(value, readers) else { return Input::plain(value) };
        self.absorbed[value.0] = true;
        Input { select: true, ..Input::plain(x) }
    }
}

fn embed(weight: Weight, by: Lookup, output: Output) -> Work {
    Work::Embed { table: Matrix::alternating(&[Segment { weight, bias: None }]), by, output }
}
