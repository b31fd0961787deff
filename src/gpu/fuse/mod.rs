//! Groups the graph's ops into tasks that each make one trip through memory. What cannot fuse runs alone.

pub mod attention;
pub mod experts;
mod inference;
pub mod recurrent;
mod training;

pub use training::training_tasks;

use super::matrix::{JoinedLora, Matrix, Order, Segment};
use crate::graph::{Activation, ColumnMap, Graph, Heads, Lookup, Norm, Op, RopeSpec, Term, Value, Weight};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Fusion {
    None,
    /// A trained weight's rows keep their order, so a joined matrix takes no epilogue.
    Training,
    Inference,
}

pub struct Task {
    /// The last op that it covers.
    pub value: Value,
    pub op: FusedOp,
}

pub enum FusedOp {
    Embed {
        table: Weight,
        by: Lookup,
        output: Epilogue,
    },
    Project {
        input: Prologue,
        matrix: Matrix,
        lora: Option<JoinedLora>,
        output: Epilogue,
    },
    /// A prologue and an epilogue with nothing between them. The result is then multiplied by `scale`.
    Rows {
        input: Prologue,
        output: Epilogue,
        scale: Option<Weight>,
    },
    Attention(attention::Attention),
    Experts(experts::ExpertWork),
    GatedDeltaRule(recurrent::GatedNorm),
    /// The sum of `dy · matrix` over the terms.
    InputGrad {
        terms: Vec<(Prologue, Matrix)>,
        output: Epilogue,
    },
    /// Adds to the gradients of a matrix and of the biases that it names.
    WeightGrad {
        dy: Prologue,
        x: Prologue,
        matrix: Matrix,
    },
    /// The gradient for `x`, and for `affine`: the gain, the bias, both or neither.
    NormGrad {
        dy: Value,
        x: Value,
        norm: Norm,
        affine: Vec<Weight>,
        output: Epilogue,
    },
    /// The op by itself.
    Alone,
}

/// A prologue: `norm(select(source(reads)))`.
#[derive(Clone, PartialEq)]
pub struct Prologue {
    /// The value that it makes, or the first of them.
    pub value: Value,
    pub source: Source,
    pub reads: Vec<Value>,
    pub select: bool,
    pub norm: Option<Norm>,
}

/// How a prologue makes a row from the values that it reads.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    Plain,
    Scaled(f32),
    Activated(Activation),
    Columns(ColumnMap),
    /// `activation(gate) · up`. A narrower gate is repeated, and a wider `up` is read from column `up_start` on.
    Gated {
        activation: Activation,
        up_start: usize,
    },
    /// From `dy`, `gate` and `up`: the gradient for `gate`.
    GateGrad(Activation),
    /// From the same: the gradient for `up`.
    UpGrad(Activation),
    /// Both of those side by side.
    GatedGrads(Activation),
    /// The values side by side.
    Joined,
}

/// An epilogue.
pub enum Epilogue {
    Store(Elementwise),
    Gated(Activation),
    /// Each segment of the matrix makes one of these values.
    Split(Vec<Value>),
    Heads {
        heads: Heads,
        norms: Option<attention::HeadNorms>,
        rope: Option<RopeSpec>,
    },
}

/// What happens to a value before it is stored.
#[derive(Clone, Copy)]
pub enum Elementwise<T = Value> {
    Nothing,
    Activate(Activation),
    /// Times the activation's slope at this value.
    Slope(Activation, T),
    /// The value is the gate, and this is `up`.
    Gate(Activation, T),
    /// The value is `up`, and this is the gate.
    GatedBy(Activation, T),
    Plus(T),
    Times(f32),
}

impl FusedOp {
    fn rows(input: Prologue, output: Epilogue) -> Self {
        Self::Rows { input, output, scale: None }
    }

    fn matrices(&self) -> Vec<&Matrix> {
        match self {
            Self::Project { matrix, .. } | Self::WeightGrad { matrix, .. } => vec![matrix],
            Self::InputGrad { terms, .. } => terms.iter().map(|(_, matrix)| matrix).collect(),
            _ => Vec::new(),
        }
    }
}

impl Prologue {
    pub fn plain(x: Value) -> Self {
        Self { value: x, source: Source::Plain, reads: vec![x], select: false, norm: None }
    }

    /// For `value`, which `op` makes.
    fn of(value: Value, source: Source, op: &Op) -> Self {
        Self { source, reads: op.inputs(), ..Self::plain(value) }
    }
}

impl Epilogue {
    pub const PLAIN: Self = Self::Store(Elementwise::Nothing);
}

/// The tasks in the order that they run.
pub fn tasks(graph: &Graph, fusion: Fusion) -> Vec<Task> {
    Fuser::new(graph, fusion, &[]).tasks()
}

struct Fuser<'a> {
    graph: &'a Graph,
    fusion: Fusion,
    /// The joined matrices of training.
    joined: &'a [Matrix],
    uses: Vec<usize>,
    absorbed: Vec<bool>,
}

impl<'a> Fuser<'a> {
    fn new(graph: &'a Graph, fusion: Fusion, joined: &'a [Matrix]) -> Self {
        let (mut uses, absorbed) = (vec![0; graph.nodes().len()], vec![false; graph.nodes().len()]);
        graph.nodes().iter().flat_map(|node| node.op.inputs()).for_each(|input| uses[input.0] += 1);
        Self { graph, fusion, joined, uses, absorbed }
    }

    fn tasks(mut self) -> Vec<Task> {
        // Patterns are matched from their last op, where all their inputs are ready.
        let mut tasks = Vec::new();
        for (value, _) in self.graph.values().rev() {
            if self.absorbed[value.0] {
                continue;
            }
            if let Some((matrix, x, values)) = self.joined_linears(value) {
                // This one runs at its first op, since the readers of that may come before the next.
                if values.iter().all(|&other| value <= other) {
                    let (input, matrix) = (self.input(x, values.len()), matrix.clone());
                    tasks.push(Task {
                        value,
                        op: FusedOp::Project { input, matrix, lora: None, output: Epilogue::Split(values) },
                    });
                }
                continue;
            }
            let works = self.attention(value).unwrap_or_else(|| vec![self.work(value)]);
            tasks.extend(works.into_iter().rev().map(|op| Task { value, op }));
        }
        tasks.reverse();
        if self.fusion == Fusion::Inference { self.merge_tasks(tasks) } else { tasks }
    }

    fn work(&mut self, value: Value) -> FusedOp {
        if let Some(work) = self.expert_work(value) {
            return FusedOp::Experts(work);
        }
        let op = &self.graph[value].op;
        let alone = |input| FusedOp::rows(input, Epilogue::PLAIN);
        match *op {
            Op::SelectRows { .. } => alone(Prologue { select: true, ..Prologue::of(value, Source::Plain, op) }),
            Op::GateGrad { activation, .. } => alone(Prologue::of(value, Source::GateGrad(activation), op)),
            Op::UpGrad { activation, .. } => alone(Prologue::of(value, Source::UpGrad(activation), op)),
            Op::ScaleBy { x, weight } => {
                FusedOp::Rows { input: Prologue::plain(x), output: Epilogue::PLAIN, scale: Some(weight) }
            }
            Op::Activate { x, activation } => self.with_elementwise(x, Elementwise::Activate(activation)),
            Op::Scale { x, factor } => self.with_elementwise(x, Elementwise::Times(factor)),
            Op::ActivateGrad { dy, x, activation } => self.with_elementwise(dy, Elementwise::Slope(activation, x)),
            // The later one is the update, and the earlier the stream that it is added to.
            Op::Add { a, b } => {
                self.summed_input_grads(value).unwrap_or_else(|| self.with_elementwise(a.max(b), Elementwise::Plus(a.min(b))))
            }
            Op::Gated { gate, up, activation } => self
                .gated_epilogue(gate, up, activation)
                .unwrap_or_else(|| alone(self.gated_prologue(value, gate, up, activation))),
            Op::Accumulate { term: Term::Outer { .. } | Term::Sum { .. }, .. } => {
                self.weight_grad(value).unwrap_or(FusedOp::Alone)
            }
            _ => self.ending_in(value, Epilogue::PLAIN).unwrap_or(FusedOp::Alone),
        }
    }

    /// The op behind `value`, if nothing but the task in the making reads it, `readers` times.
    fn private(&self, value: Value, readers: usize) -> Option<&'a Op> {
        (self.fusion != Fusion::None && self.uses[value.0] == readers).then(|| &self.graph[value].op)
    }

    /// The work of `value`, if its op takes an epilogue.
    fn ending_in(&mut self, value: Value, output: Epilogue) -> Option<FusedOp> {
        let op = &self.graph[value].op;
        Some(match *op {
            Op::Norm { norm, .. } => {
                FusedOp::rows(Prologue { norm: Some(norm), ..Prologue::of(value, Source::Plain, op) }, output)
            }
            Op::Columns { map, .. } => FusedOp::rows(Prologue::of(value, Source::Columns(map), op), output),
            Op::Gated { gate, up, activation } if matches!(output, Epilogue::Store(Elementwise::Plus(_))) => {
                FusedOp::rows(self.gated_prologue(value, gate, up, activation), output)
            }
            Op::Embed { table, by } => FusedOp::Embed { table, by, output },
            Op::Linear { x, weight, bias, .. } if self.joined_linears(value).is_none() => {
                let matrix = Matrix { segments: vec![Segment { weight, bias }], order: Order::Alternating };
                FusedOp::Project { input: self.input(x, 1), matrix, lora: None, output }
            }
            Op::Experts(op) => FusedOp::Experts(self.expert_ending_in(op, output)?),
            Op::LinearGrad { dy, weight } => FusedOp::InputGrad { terms: vec![(self.input(dy, 1), Matrix::of(weight))], output },
            Op::NormGrad { dy, x, norm } => FusedOp::NormGrad { dy, x, norm, affine: self.affine_grads(value, dy, norm), output },
            _ => return None,
        })
    }

    /// Hangs an epilogue on the op that makes `x`.
    fn with_elementwise(&mut self, x: Value, finish: Elementwise) -> FusedOp {
        self.absorb(x, finish).unwrap_or(FusedOp::rows(Prologue::plain(x), Epilogue::Store(finish)))
    }

    /// The work of `x` with this epilogue, if nothing else reads `x` and its op takes one.
    fn absorb(&mut self, x: Value, finish: Elementwise) -> Option<FusedOp> {
        let fused = self.private(x, 1).and_then(|_| self.ending_in(x, Epilogue::Store(finish)));
        self.absorbed[x.0] = fused.is_some();
        fused
    }

    /// The gated op `value` as a prologue, which reads through a repeat of its gate and through a slice of `up`.
    fn gated_prologue(&mut self, value: Value, mut gate: Value, mut up: Value, activation: Activation) -> Prologue {
        let mut up_start = 0;
        if let Some(&Op::Columns { x, map: ColumnMap::Repeat }) = self.private(gate, 1) {
            self.absorbed[gate.0] = true;
            gate = x;
        }
        if let Some(&Op::Columns { x, map: ColumnMap::Slice(start) }) = self.private(up, 1)
            && start.is_multiple_of(4)
        {
            self.absorbed[up.0] = true;
            (up, up_start) = (x, start);
        }
        Prologue { source: Source::Gated { activation, up_start }, reads: vec![gate, up], ..Prologue::plain(value) }
    }

    /// Joins linears that share their input into one matrix.
    fn linears(&mut self, values: &[Value], order: Order) -> Option<(Prologue, Matrix)> {
        let linear = |&value: &Value| match *self.private(value, 1)? {
            // Alternating rows must have one type. Heads come one segment after another, so they can be split by type.
            Op::Linear { x, weight, bias, .. } => {
                Some(((x, (order == Order::Alternating).then(|| self.graph[weight].dtype())), Segment { weight, bias }))
            }
            _ => None,
        };
        let (kinds, segments): (Vec<_>, Vec<_>) = values.iter().map(linear).collect::<Option<_>>()?;
        if self.fusion != Fusion::Inference || kinds.iter().any(|&kind| kind != kinds[0]) {
            return None;
        }
        values.iter().for_each(|value| self.absorbed[value.0] = true);
        Some((self.input(kinds[0].0, values.len()), Matrix { segments, order }))
    }

    /// Makes `value` the input of a product, which replaces `readers` of the ops that read it.
    fn input(&mut self, value: Value, readers: usize) -> Prologue {
        match self.fusion {
            Fusion::None => Prologue::plain(value),
            Fusion::Training => self.prologue(value, readers),
            Fusion::Inference => self.inference_prologue(value, readers),
        }
    }

    /// Records that `readers` ops now read the inputs of `value` directly. A value with no readers left needs no task.
    fn bypass(&mut self, value: Value, readers: usize) {
        self.graph[value].op.inputs().into_iter().for_each(|input| self.uses[input.0] += 1);
        self.uses[value.0] -= readers;
        self.absorbed[value.0] |= self.uses[value.0] == 0;
    }
}
