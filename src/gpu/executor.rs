//! The GPU back end: plans a graph once, then replays the plan for every step.

use super::{
    Device, Variants,
    error::OutOfMemory,
    kernels::{Target, tile_rows},
    memory::Sizes,
    program::{Dispatch, Program, Shape, bind},
    runner::Runner,
    table::{Count, NO_TOKEN, Table},
};
use crate::graph::{Backend, Capacity, Choice, Graph, Limits, MAX_TOP, PerPool, Pool, Settings, Stats, Step, Timing, Value};
use anyhow::Result;
use std::collections::{HashMap, hash_map::Entry};

/// Some lavapipe releases silently end a shader's loops after 65,535 turns, which attention would reach on longer contexts.
const SOFTWARE_SLOTS: usize = 8192;
/// Enough for the tiled kernels to fill a GPU, and half of a full step.
const MIXED_PREFILL_ROWS: usize = 256;

/// A graph loaded on a GPU.
pub struct Gpu {
    runner: Runner,
    program: Program,
    capacity: Capacity,
    limits: Limits,
    tile_rows: usize,
    keeps_values: bool,
    plans: HashMap<Shape, Vec<Dispatch>>,
    table: Table,
}

impl Gpu {
    /// `device` must have been opened for `variants`.
    pub fn new(device: &Device, variants: &Variants, graph: &Graph, settings: &Settings) -> Result<Self> {
        Limits::check_load(graph, settings)?;
        let target = Target::on(device, variants, settings.math);
        Self::load(device, Program::new(graph, settings, target, settings.fuse)?, settings)
    }

    pub(super) fn load(device: &Device, program: Program, settings: &Settings) -> Result<Self> {
        let (graph, target) = (&program.selector.graph, &program.selector.target);
        let plan = program.buffer_plan(!settings.keep_values);
        let bindable = |pool: Pool, wanted: usize| {
            let most = plan.slot_sizes(pool).map(|bytes| (target.binding_limit / bytes) as usize / pool.slots() * pool.slots());
            most.chain(target.software.then_some(SOFTWARE_SLOTS)).fold(wanted, usize::min)
        };
        let wanted = Settings {
            rows: program.selector.rows,
            picks: program.selector.picks,
            slots: bindable(Pool::Pages, settings.slots),
            window_slots: bindable(Pool::WindowPages, settings.window_slots),
            states: bindable(Pool::States, settings.states),
            ..*settings
        };
        let budget = settings.memory.unwrap_or_else(|| device.adapter.memory());
        let capacity = plan.footprint(graph).capacity(graph, &wanted, budget, &device.adapter.name())?;
        let sizes = Sizes {
            table: Table::most_bytes(capacity, graph[graph.logits()].width),
            outcome: outcome_bytes(capacity.picks, MAX_TOP),
            slots: PerPool::from_fn(|pool| capacity.of(pool) * pool.slots()),
        };

        let runner = Runner::load(device, graph, &plan, sizes, &program.launches(Shape::DECODE), settings.profile)?;
        Ok(Self {
            capacity: Capacity { steps: runner.depth, mixed_prefill_rows: MIXED_PREFILL_ROWS, ..capacity },
            limits: Limits::new(graph, capacity),
            tile_rows: tile_rows(graph, target),
            keeps_values: settings.keep_values,
            plans: HashMap::new(),
            table: Table::new(capacity),
            runner,
            program,
        })
    }

    /// Compiles the kernels of all these steps at once, which keeps more cores busy than one step's do.
    pub fn precompile(&self, steps: &[Step]) -> Result<()> {
        let launches = Vec::from_iter(steps.iter().flat_map(|step| self.program.launches(Shape::of(step))));
        self.runner.device.precompile(launches.iter().map(|(_, launch)| &launch.shader))
    }

    fn grow(&mut self, pool: Pool, slots: usize) -> Result<()> {
        let slots = slots.min(self.capacity.of(pool) * pool.slots());
        if slots <= self.runner.memory.slots(pool) {
            return Ok(());
        }
        self.plans.clear();
        self.runner.memory.grow(pool, slots)
    }
}

/// The step's serial, then a token and a log-probability for each pick, and for the `top` likeliest of each.
fn outcome_bytes(picks: usize, top: usize) -> u64 {
    4 + 8 * (picks * (1 + top)) as u64
}

impl Backend for Gpu {
    fn device(&self) -> &str {
        &self.runner.name
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn reserve(&mut self, pool: Pool, count: usize) -> Result<usize> {
        match self.grow(pool, count.saturating_mul(pool.slots())) {
            Err(error) if !error.is::<OutOfMemory>() => Err(error),
            _ => Ok(self.runner.memory.slots(pool) / pool.slots()),
        }
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        self.limits.check(step)?;
        Pool::ALL.into_iter().try_for_each(|pool| self.grow(pool, step.slots_needed(pool)))?;
        let shape = Shape::of(step);
        if let Entry::Vacant(entry) = self.plans.entry(shape) {
            entry.insert(bind(&self.runner.device, &self.runner.memory, self.program.launches(shape))?);
        }
        self.table.write(step, self.tile_rows);
        let pairs = step.pairs();
        self.runner.submit(
            &self.plans[&shape],
            &self.table.words,
            &|count| self.table.count(count),
            pairs,
            outcome_bytes(step.picks.len(), step.top),
        )
    }

    fn collect(&mut self, choices: &mut Vec<Choice>) -> Result<()> {
        choices.clear();
        self.runner.collect(|words| {
            choices.extend(words.as_chunks().0.iter().map(|&[token, logprob]| match token {
                NO_TOKEN => Choice { token: 0, logprob: f32::NAN },
                token => Choice { token, logprob: f32::from_bits(logprob) },
            }));
        })
    }

    fn read(&mut self, value: Value) -> Result<Option<Vec<f32>>> {
        let selector = &self.program.selector;
        if !self.keeps_values && value != selector.graph.logits() {
            return Ok(None);
        }
        let (rows, width) = (self.table.count(Count::Rows(selector.graph[value].rows)), selector.graph[value].width);
        self.runner.memory.read(&selector.result(value), rows, width, width.next_multiple_of(4))
    }

    fn stats(&self) -> Stats {
        self.runner.stats()
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        self.runner.take_timings()
    }
}
