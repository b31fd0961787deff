//! The GPU back end: plans a graph once, then replays the plan for every step.

use super::{
    Device, Variants,
    buffer::Buffer,
    flight::Flight,
    kernels::{Target, tile_rows},
    memory::Memory,
    profile::Profiler,
    program::{Dispatch, Program, Shape},
    record::record,
    table::{Count, Table},
};
use crate::graph::{Backend, Capacity, Choice, Footprint, Graph, Limits, PAGE, Settings, Stats, Step, Timing, Value};
use anyhow::{Context, Result, ensure};
use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    time::Instant,
};

/// One runs, one is queued behind it, and the host records a third.
const STEPS_IN_FLIGHT: usize = 3;
/// Bytes that a submission's rows read between them. A slow GPU does that in a tenth of its watchdog's two seconds.
const SUBMISSION_BYTES: u64 = 2 << 30;

/// A graph loaded on a GPU.
pub struct Gpu {
    device: Device,
    name: String,
    program: Program,
    memory: Memory,
    footprint: Footprint,
    capacity: Capacity,
    limits: Limits,
    tile_rows: Option<usize>,
    keeps_values: bool,
    plans: HashMap<Shape, Vec<Dispatch>>,
    table: Table,
    idle: Vec<Flight>,
    flying: VecDeque<Flight>,
    profiler: Option<Profiler>,
    stats: Stats,
}

impl Gpu {
    /// `device` must have been opened for `variants`.
    pub fn new(device: &Device, variants: &Variants, graph: &Graph, settings: &Settings) -> Result<Self> {
        Limits::check_load(graph, settings)?;
        let target = Target::new(&device.adapter, variants, settings.math);
        Self::load(device, Program::new(graph, settings, target, settings.fuse)?, settings)
    }

    pub(super) fn load(device: &Device, program: Program, settings: &Settings) -> Result<Self> {
        let (name, chooser) = (device.adapter.name(), &program.chooser);
        let graph = &chooser.graph;
        let plan = program.buffer_plan(!settings.keep_values);
        let footprint = plan.footprint(graph);
        let bindable = plan.cell_sizes().map(|bytes| (chooser.target.binding_limit / bytes) as usize / PAGE * PAGE);
        let budget = settings.memory.unwrap_or_else(|| device.adapter.memory());
        let pages = footprint.pages(bindable.fold(settings.cells, usize::min), budget, &name)?;
        let steps = if settings.profile { 1 } else { STEPS_IN_FLIGHT };
        let capacity = Capacity { rows: chooser.rows, picks: chooser.picks, pages, steps };

        let (memory, compiled) =
            rayon::join(|| Memory::new(device, graph, &plan, capacity), || program.precompile(device, Shape::DECODE));
        Ok(Self {
            memory: compiled.and(memory)?,
            idle: (0..steps).map(|_| Flight::new(device, capacity)).collect::<Result<_>>()?,
            profiler: settings.profile.then(|| Profiler::new(device)).transpose()?,
            limits: Limits::new(graph, capacity),
            tile_rows: tile_rows(graph),
            keeps_values: settings.keep_values,
            device: device.clone(),
            plans: HashMap::new(),
            table: Table::default(),
            flying: VecDeque::with_capacity(steps),
            stats: Stats::default(),
            name,
            program,
            footprint,
            capacity,
        })
    }

    /// Decode steps go in one command buffer. The more rows and keys a step has, the fewer layers share one.
    fn layers_per_submission(&self, step: &Step, layers: usize) -> usize {
        let keys: usize = step.spans.iter().map(|span| span.rows.len() * span.end()).sum();
        let bytes = step.tokens.len() as u64 * self.footprint.weights + keys as u64 * self.footprint.cell;
        (SUBMISSION_BYTES * layers as u64 / bytes.max(1)).max(1) as usize
    }
}

impl Backend for Gpu {
    fn device(&self) -> &str {
        &self.name
    }

    fn capacity(&self) -> Capacity {
        self.capacity
    }

    fn submit(&mut self, step: &Step) -> Result<()> {
        let start = Instant::now();
        self.limits.check(step)?;
        self.device.check()?;
        if self.memory.reserve(step.cells_needed())? {
            self.plans.clear();
        }
        let shape = Shape::of(step);
        if let Entry::Vacant(entry) = self.plans.entry(shape) {
            entry.insert(self.program.bind(&self.device, &self.memory, shape)?);
        }
        let plan = &self.plans[&shape];
        ensure!(self.profiler.is_none() || plan.len() <= Profiler::MOST_DISPATCHES, "too many dispatches to profile");
        let layers = plan.iter().rev().find_map(|dispatch| dispatch.layer).map_or(1, |last| last + 1);
        let layers_per_submission = self.layers_per_submission(step, layers);
        let buffer = |name| self.memory.get(name).context("every plan has a table and an outcome");

        let mut flight = self.idle.pop().context("too many steps in flight")?;
        let mut encoder = self.device.encoder();
        self.table.write(step, self.tile_rows);
        flight.begin(&mut encoder, &self.table, buffer(&Buffer::Table)?)?;
        let recorded = record(&self.device, encoder, plan, &self.table, layers_per_submission, self.profiler.as_mut())?;
        flight.launch(&self.device, recorded.encoder, buffer(&Buffer::Outcome)?, step.picks.len())?;
        self.flying.push_back(flight);

        (self.stats.dispatches, self.stats.layer_dispatches) = (recorded.dispatches, recorded.layer_dispatches);
        if let Some(profiler) = &mut self.profiler {
            profiler.host("record", start);
        }
        Ok(())
    }

    fn collect(&mut self, choices: &mut Vec<Choice>) -> Result<()> {
        let start = Instant::now();
        let mut flight = self.flying.pop_front().context("no step is in flight")?;
        flight.land(&self.device, choices)?;
        self.idle.push(flight);
        if let Some(profiler) = &mut self.profiler {
            profiler.host("wait", start);
            profiler.gather(&self.device)?;
        }
        Ok(())
    }

    fn read(&mut self, value: Value) -> Result<Option<Vec<f32>>> {
        let chooser = &self.program.chooser;
        let kept = self.keeps_values || value == chooser.graph.logits();
        let Some(buffer) = self.memory.get(&chooser.result(value)).filter(|_| kept) else { return Ok(None) };
        let node = &chooser.graph[value];
        let (rows, pitch) = (self.table.count(Count::Rows(node.rows)), node.width.next_multiple_of(4));
        let padded: Vec<f32> = self.device.download(buffer, (4 * rows * pitch) as u64)?;
        Ok(Some(padded.chunks(pitch).flat_map(|row| &row[..node.width]).copied().collect()))
    }

    fn stats(&self) -> Stats {
        Stats { bytes: self.memory.bytes, allocations: self.memory.allocations, ..self.stats }
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        self.profiler.as_mut().map(|profiler| std::mem::take(&mut profiler.timings)).unwrap_or_default()
    }
}
