//! The CPU back end: runs a graph op by op, unfused, with SIMD on all cores.
//!
//! No result depends on the other rows of a step, or on the number of threads, which `RAYON_NUM_THREADS` sets.
//! Under [`crate::Math::Fast`], inference's cache and the activations that meet packed weights in a linear layer are
//! 16-bit integers with a scale for each row.

mod activation;
mod attention;
mod buffer;
mod cache;
mod element;
mod experts;
mod interpreter;
mod kv_caches;
mod learner;
mod linear;
mod peaks;
mod plan;
mod pool;
mod products;
mod recurrent;
mod rope;
mod rowwise;
mod sample;
mod simd;
#[cfg(test)]
mod tests;
mod token_history;
mod weights;

pub use learner::CpuLearner;

use crate::graph::{Backend, Capacity, Choice, Footprint, Graph, Limits, Op, PAGE, Pick, Settings, Stats, Step, Timing, Value};
use crate::tensor::MappedFiles;
use anyhow::{Result, ensure};
use fearless_simd::Level;
use interpreter::Interpreter;
use kv_caches::KvCaches;
use plan::Plan;
use pool::Workers;
use recurrent::States;
use sample::Logits;
use simd::{describe, dispatch};
use token_history::TokenHistory;

/// Matrices multiply near their full speed from here on, and each further row keeps the decoding sequences waiting.
const MIXED_PREFILL_ROWS: usize = 64;

/// A graph that is ready to run on this machine's processor.
pub struct Cpu {
    device: String,
    capacity: Capacity,
    limits: Limits,
    footprint: Footprint,
    interpreter: Interpreter,
    /// The mapped files that every step reads its weights from.
    files: MappedFiles,
    caches: KvCaches,
    states: States,
    history: TokenHistory,
    choices: Vec<Choice>,
    uncollected: bool,
}

impl Cpu {
    /// Fails if the weights, the activations and one page of the cache do not fit in memory.
    pub fn new(graph: &Graph, settings: &Settings) -> Result<Self> {
        Self::on(graph, settings, Level::new(), rayon::current_num_threads())
    }

    /// A description of this machine's processor.
    pub fn name() -> String {
        describe(Level::new(), rayon::current_num_threads())
    }

    fn on(graph: &Graph, settings: &Settings, level: Level, threads: usize) -> Result<Self> {
        Limits::check_load(graph, settings)?;
        let plan = Plan::new(graph, settings);
        let footprint = plan.footprint(graph, threads);
        let granted = footprint.capacity(graph, settings, settings.memory.unwrap_or_else(Footprint::shared_budget), "the CPU")?;
        let (capacity, pages) = (Capacity { mixed_prefill_rows: MIXED_PREFILL_ROWS, ..granted }, granted.pages);
        let mut interpreter = Interpreter::new(graph, settings, &plan, level, threads, Plan::scratch(graph, pages * PAGE))?;
        interpreter.stats.bytes = footprint.weights + footprint.activations;
        interpreter.stats.allocations += plan.caches.len() as u64;
        Ok(Self {
            device: describe(level, threads),
            capacity,
            limits: Limits::new(graph, capacity),
            footprint,
            interpreter,
            files: MappedFiles::of(
                graph.weights().iter().map(|weight| &weight.tensor).filter(|tensor| tensor.stored().is_some()),
            ),
            caches: KvCaches::new(graph, &plan.caches, capacity)?,
            states: States::new(graph, capacity.states)?,
            history: TokenHistory::new(pages * PAGE)?,
            choices: Vec::with_capacity(settings.picks),
            uncollected: false,
        })
    }

    /// Does what [`Backend::submit`] does, and calls `after` with each op's result as `[rows, width]`. Later ops see
    /// whatever it leaves there.
    pub fn run_with(&mut self, step: &Step, after: &mut dyn FnMut(Value, &mut [f32]) -> Result<()>) -> Result<()> {
        self.limits.check(step)?;
        // A file that has become shorter would end the process within the step.
        self.files.check()?;
        let Self { interpreter, history, choices, .. } = self;
        self.uncollected = false;
        history.record_inputs(step, &mut interpreter.ids)?;
        interpreter.begin(step);
        interpreter.stats.bytes = interpreter.stats.bytes.max(self.footprint.bytes_for(step));

        for value in (0..interpreter.nodes.len()).map(Value) {
            interpreter.compute(value, after, |interpreter, y| {
                match interpreter.nodes[value.0].op {
                    Op::Attention { .. } => self.caches.attend(interpreter, step, value, y),
                    Op::Recurrent(_) => recurrent::run(interpreter, value, step, Some(&mut self.states), y),
                    _ => interpreter.forward(value, step, y)?,
                }
                Ok(())
            })?;
        }
        interpreter.timed("sample", |interpreter| choose(interpreter, history, step, choices));
        history.record_choices(step, choices);
        self.files.check()?;
        self.uncollected = true;
        Ok(())
    }
}

fn choose(interpreter: &mut Interpreter, history: &TokenHistory, step: &Step, choices: &mut Vec<Choice>) {
    let last = Value(interpreter.nodes.len() - 1);
    let (logits, width) = (interpreter.values.get(last), interpreter.nodes[last.0].width);
    choices.resize(step.picks.len() * (1 + step.top), Choice { token: 0, logprob: f32::NAN });
    if choices.is_empty() {
        return;
    }
    let (choices, tops) = choices.split_at_mut(step.picks.len());
    let pieces = sample::pieces(&mut interpreter.workers, &logits[..step.picks.len() * width], width);
    let Workers { level, pool } = &mut interpreter.workers;
    pool.each(choices, |at, choice, scratch| {
        let (Pick { row, rule }, logits) = (step.picks[at], Logits::new(logits, &pieces, width, at));
        *choice = dispatch!(*level, simd => logits.choose(simd, rule, step.processor(at), history.tokens(step, row), scratch));
    });
    if !tops.is_empty() {
        pool.tiles(tops, step.top, [1, step.top], |mut tile, _| {
            let at = tile.rows().start;
            Logits::new(logits, &pieces, width, at).likeliest(tile.row(at));
        });
    }
}

impl Backend for Cpu {
    fn device(&self) -> &str {
        &self.device
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        self.run_with(step, &mut |_, _| Ok(()))
    }

    fn collect(&mut self, choices: &mut Vec<Choice>) -> Result<()> {
        ensure!(std::mem::take(&mut self.uncollected), "there is no step to collect");
        choices.clone_from(&self.choices);
        Ok(())
    }

    fn read(&mut self, value: Value) -> Result<Option<Vec<f32>>> {
        let kept = self.interpreter.settings.keep_values || value.0 + 1 == self.interpreter.nodes.len();
        Ok(kept.then(|| self.interpreter.values.get(value).to_vec()))
    }

    fn stats(&self) -> Stats {
        self.interpreter.stats
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        std::mem::take(&mut self.interpreter.timings)
    }
}
