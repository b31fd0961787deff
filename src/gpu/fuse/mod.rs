//! Groups the graph's ops into tasks that each make one trip through memory. What cannot fuse runs alone.

pub mod attention;
mod training;

pub use training::training_tasks;

use super::matrix::{JoinedLora, Matrix, Order, Segment};
use crate::graph::{Activation, Graph, Heads, Lookup, Norm, Op, RopeSpec, Term, Value, Weight};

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
    /// A prologue and an epilogue with nothing between them.
    Rows {
        input: Prologue,
        output: Epilogue,
    },
    Attention(attention::Attention),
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
#[derive(Clone)]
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
    /// `activation(gate) · up`
    Gated(Activation),
    /// From `dy`, `gate` and `up`: the gradient for `gate`.
    GatedGrad(Activation),
    /// The same, and beside it the gradient for `up`.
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
    Plus(T),
    Times(f32),
}

impl FusedOp {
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
        tasks
    }

    fn work(&mut self, value: Value) -> FusedOp {
        let op = &self.graph[value].op;
        let alone = |input| FusedOp::Rows { input, output: Epilogue::PLAIN };
        match *op {
            Op::Norm { norm, .. } => alone(Prologue { norm: Some(norm), ..Prologue::of(value, Source::Plain, op) }),
            Op::SelectRows { .. } => alone(Prologue { select: true, ..Prologue::of(value, Source::Plain, op) }),
            Op::GateGrad { activation, .. } => alone(Prologue::of(value, Source::GatedGrad(activation), op)),
            Op::Activate { x, activation } => self.with_elementwise(x, Elementwise::Activate(activation)),
            Op::Scale { x, factor } => self.with_elementwise(x, Elementwise::Times(factor)),
            Op::ActivateGrad { dy, x, activation } => self.with_elementwise(dy, Elementwise::Slope(activation, x)),
            // The later one is the update, and the earlier the stream that it is added to.
            Op::Add { a, b } => {
                self.summed_input_grads(value).unwrap_or_else(|| self.with_elementwise(a.max(b), Elementwise::Plus(a.min(b))))
            }
            Op::Gated { gate, up, activation } => match self.linears(&[gate, up], Order::Alternating) {
                Some((input, matrix)) => FusedOp::Project { input, matrix, lora: None, output: Epilogue::Gated(activation) },
                None => alone(Prologue::of(value, Source::Gated(activation), op)),
            },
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
        Some(match self.graph[value].op {
            Op::Embed { table, by } => FusedOp::Embed { table, by, output },
            Op::Linear { x, weight, bias, .. } if self.joined_linears(value).is_none() => {
                let matrix = Matrix { segments: vec![Segment { weight, bias }], order: Order::Alternating };
                FusedOp::Project { input: self.input(x, 1), matrix, lora: None, output }
            }
            Op::LinearGrad { dy, weight } => FusedOp::InputGrad { terms: vec![(self.input(dy, 1), Matrix::of(weight))], output },
            Op::NormGrad { dy, x, norm } => FusedOp::NormGrad { dy, x, norm, affine: self.affine_grads(value, dy, norm), output },
            _ => return None,
        })
    }

    /// Hangs an epilogue on the op that makes `x`.
    fn with_elementwise(&mut self, x: Value, finish: Elementwise) -> FusedOp {
        let fused = self.private(x, 1).and_then(|_| self.ending_in(x, Epilogue::Store(finish)));
        self.absorbed[x.0] = fused.is_some();
        fused.unwrap_or(FusedOp::Rows { input: Prologue::plain(x), output: Epilogue::Store(finish) })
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

    fn input(&mut self, value: Value, readers: usize) -> Prologue {
        if self.fusion == Fusion::Training {
            return self.prologue(value, readers);
        }
        match self.private(value, readers) {
            Some(&Op::Norm { x, norm }) if self.graph[norm.gain].cols() == self.graph[x].width => {
                self.absorbed[value.0] = true;
                Prologue { value, norm: Some(norm), ..self.selection(x, 1) }
            }
            _ => self.selection(value, readers),
        }
    }

    fn selection(&mut self, value: Value, readers: usize) -> Prologue {
        let Some(&Op::SelectRows { x }) = self.private(value, readers) else { return Prologue::plain(value) };
        self.absorbed[value.0] = true;
        Prologue { value, select: true, ..Prologue::plain(x) }
    }
}
