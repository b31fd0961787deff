//! Training on the CPU.

mod attention;
mod cross_entropy;
mod muon;
mod ops;
mod optimizer;

use super::{
    buffer::Buffer,
    interpreter::{After, Interpreter},
    kv_caches::attention_ops,
    linear::{Linear, LinearGrad, MatrixGrad},
    plan::Plan,
    sample,
    simd::{describe, dispatch},
};
use crate::graph::{
    Batch, Draw, Footprint, GradientGroup, Graph, Heads, Learner, Limits, Method, Op, Outcome, PAGE, Pass, Predictor, Settings,
    State, Stats, Step, Term, Timing, Token, TooLarge, TrainSettings, UpdateSettings, Value, Weight,
};
use anyhow::{Context, Result, ensure};
use attention::{AttentionSizes, TrainAttention};
use cross_entropy::CrossEntropy;
use fearless_simd::Level;
use ops::Ops;
use optimizer::Optimizer;
use std::collections::VecDeque;

/// A graph that is ready to train on this machine's processor.
pub struct CpuLearner {
    device: String,
    train_settings: TrainSettings,
    vocabulary: usize,
    /// The op that gives the loss.
    cross_entropy: Value,
    interpreter: Interpreter,
    attention: TrainAttention,
    optimizer: Optimizer,
    groups: Vec<GradientGroup>,
    step: Step,
    /// A block table that is long enough for the longest sequence.
    pages: Vec<u32>,
    /// The number of values that the latest pass computed.
    reached: usize,
    /// Each row's weighted loss in the latest pass.
    losses: Vec<f32>,
    outcomes: VecDeque<Outcome>,
}

impl CpuLearner {
    /// `graph` comes from [`Graph::differentiate`]. Fails with [`TooLarge`] if training does not fit in memory.
    pub fn new(graph: &Graph, train_settings: &TrainSettings) -> Result<Self> {
        Self::on(graph, train_settings, Level::new(), rayon::current_num_threads())
    }

    pub(super) fn on(graph: &Graph, train_settings: &TrainSettings, level: Level, threads: usize) -> Result<Self> {
        let (train_settings, vocabulary) = Limits::for_training(graph, train_settings)?;
        let TrainSettings { math, rows, longest, memory, keep_values, profile } = train_settings;
        let cross_entropy = graph.values().find(|(_, node)| matches!(node.op, Op::CrossEntropy { .. }));
        let (cross_entropy, _) = cross_entropy.context("the graph has no loss: differentiate it first")?;

        let pages = longest.min(rows).div_ceil(PAGE);
        let settings = Settings { memory, keep_values, profile, ..Settings::new(math, rows, 0, pages * PAGE) };
        let (plan, sizes, scratch) = plan(graph, &settings);
        let needed = graph.weight_bytes() + (Optimizer::bytes(graph) + plan.bytes() + sizes.bytes() + threads * scratch) as u64;
        let budget = memory.unwrap_or_else(Footprint::shared_budget);
        if needed > budget {
            return Err(TooLarge { needed, budget }.into());
        }

        let mut interpreter = Interpreter::new(graph, &settings, &plan, level, threads, scratch)?;
        interpreter.stats.bytes = needed;
        Ok(Self {
            device: describe(level, threads),
            train_settings,
            vocabulary,
            cross_entropy,
            interpreter,
            attention: TrainAttention::new(sizes)?,
            optimizer: Optimizer::new(graph)?,
            groups: graph.gradient_groups(),
            step: Step::default(),
            pages: (0..pages as u32).collect(),
            reached: 0,
            losses: Vec::with_capacity(rows),
            outcomes: VecDeque::new(),
        })
    }

    /// Samples the token after `history` from logits that any learner gave.
    pub fn draw(logits: &[f32], draw: Draw, history: &[u32]) -> Result<u32> {
        let (mut scratch, history) = (Buffer::new(sample::scratch_bytes(logits.len()))?, history.iter().copied());
        Ok(dispatch!(Level::new(), simd => sample::sample(simd, logits, draw, None, history, scratch.get_mut())))
    }

    /// Does what [`Learner::submit`] does, and calls `after` with each op's result as `[rows, width]`. Later ops see
    /// whatever it leaves there. [`Pass::Evaluate`] shows only the forward ops.
    pub fn run_with(&mut self, batch: &Batch, pass: Pass, after: &mut dyn FnMut(Value, &mut [f32]) -> Result<()>) -> Result<()> {
        self.run(batch, pass, after, None)
    }

    fn run(&mut self, batch: &Batch, pass: Pass, after: After, mut send: Option<&mut dyn FnMut(Vec<f32>)>) -> Result<()> {
        batch.check(&self.train_settings, self.vocabulary)?;
        let Self { interpreter, attention, optimizer, step, .. } = self;
        step.clear();
        for rows in batch.sequences() {
            step.push(batch.tokens[rows].iter().copied().map(Token::Id), 0, &self.pages);
        }
        interpreter.ids.clone_from(&batch.tokens);
        interpreter.begin(step);

        let backward = !matches!(pass, Pass::Evaluate);
        self.losses.resize(batch.tokens.len(), 0.0);
        let mut ops = Ops { batch, step, attention, optimizer, backward, loss: f32::NAN, losses: &mut self.losses };
        let mut groups = self.groups.iter().peekable();
        self.reached = 0;
        for value in (0..if backward { interpreter.nodes.len() } else { self.cross_entropy.0 }).map(Value) {
            interpreter.compute(value, after, |interpreter, y| ops.run(interpreter, value, y))?;
            self.reached += 1;
            if let Some(send) = &mut send
                && let Some(group) = groups.next_if(|group| group.last == value)
            {
                let mut gradients = Vec::with_capacity(group.values);
                group.weights.iter().for_each(|&weight| gradients.extend(&*ops.optimizer.gradient(weight).unwrap_or_default()));
                send(gradients);
            }
        }
        if !backward {
            interpreter
                .compute(self.cross_entropy, &mut |_, _| Ok(()), |interpreter, y| ops.run(interpreter, self.cross_entropy, y))?;
        }
        let mut outcome = Outcome { loss: ops.loss, grad_norm: 0.0 };
        if let Pass::Update(adamw) = pass {
            outcome.grad_norm = optimizer.update(interpreter, adamw);
        }
        self.outcomes.push_back(outcome);
        Ok(())
    }
}

/// Plans memory for the forward and backward ops. The last result is the scratch bytes of each thread.
fn plan(graph: &Graph, settings: &Settings) -> (Plan, AttentionSizes, usize) {
    let (mut plan, rows) = (Plan::new(graph, settings), settings.rows);
    let (query, size) =
        attention_ops(graph).fold((0, 0), |most, (_, spec)| (spec.heads.query.max(most.0), spec.heads.size.max(most.1)));
    let sizes = AttentionSizes { heads: Heads { query, kv: query, size }, rows, pages: settings.slots / PAGE };
    let mut scratch = Plan::scratch(graph, settings.slots).max(sizes.scratch_bytes()).max(LinearGrad::scratch_bytes());
    for node in graph.nodes() {
        plan.staging = plan.staging.max(match node.op {
            Op::CrossEntropy { head, .. } => {
                scratch = scratch.max(Linear::scratch_bytes(node.width));
                CrossEntropy::staging_bytes(rows, graph[head].rows(), node.width)
            }
            Op::Accumulate { term: Term::Outer { dy, .. }, .. } => MatrixGrad::staging_bytes(rows, graph[dy].width),
            Op::Accumulate { term: Term::Gain { dy, .. }, .. } => 4 * rows * graph[dy].width,
            _ => 0,
        });
    }
    for &weight in graph.trained().iter().filter(|&&weight| graph.method(weight) == Method::Muon) {
        plan.staging = plan.staging.max(muon::staging_bytes(graph[weight].rows(), graph[weight].cols()));
    }
    (plan, sizes, scratch)
}

impl Learner for CpuLearner {
    fn device(&self) -> &str {
        &self.device
    }

    fn passes_in_flight(&self) -> usize {
        1
    }

    fn submit(&mut self, batch: &Batch, pass: Pass) -> Result<()> {
        self.run_with(batch, pass, &mut |_, _| Ok(()))
    }

    fn submit_and_send(&mut self, batch: &Batch, send: &mut dyn FnMut(Vec<f32>)) -> Result<()> {
        self.run(batch, Pass::Accumulate, &mut |_, _| Ok(()), Some(send))
    }

    fn submit_update(&mut self, update: UpdateSettings) -> Result<()> {
        self.outcomes.push_back(Outcome { loss: 0.0, grad_norm: self.optimizer.update(&mut self.interpreter, update) });
        Ok(())
    }

    fn collect(&mut self) -> Result<Outcome> {
        self.outcomes.pop_front().context("there is no pass to collect")
    }

    fn losses(&mut self) -> Result<Vec<f32>> {
        Ok(self.losses.clone())
    }

    fn predictor(&mut self) -> Result<Predictor<'_>> {
        self.interpreter.weights.shared().map(Predictor::Weights)
    }

    fn read_state(&mut self, weight: Weight, state: State) -> Result<Vec<f32>> {
        Ok(self.optimizer.state(&mut self.interpreter.weights, weight, state)?.to_vec())
    }

    fn write_state(&mut self, weight: Weight, state: State, values: &[f32]) -> Result<()> {
        let state = self.optimizer.state(&mut self.interpreter.weights, weight, state)?;
        ensure!(state.len() == values.len(), "weight {} has {} values, not {}", weight.0, state.len(), values.len());
        state.copy_from_slice(values);
        Ok(())
    }

    fn read(&mut self, value: Value) -> Result<Option<Vec<f32>>> {
        Ok((self.train_settings.keep_values && value.0 < self.reached).then(|| self.interpreter.values.get(value).to_vec()))
    }

    fn stats(&self) -> Stats {
        self.interpreter.stats
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        std::mem::take(&mut self.interpreter.timings)
    }
}
