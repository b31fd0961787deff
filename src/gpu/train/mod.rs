//! The GPU's learner: plans a differentiated graph once, then replays the plan for every pass.

mod logits;
pub(super) mod stages;

use super::{
    Device, Variants,
    buffer::Buffer,
    device::Download,
    kernels::{KernelSelector, Phase, Target, tile_rows},
    memory::{Memory, Sizes},
    plan::BufferPlan,
    program::{Dispatch, bind},
    runner::Runner,
    table::Count,
    train_table::Tables,
};
use crate::graph::{
    Batch, Graph, Learner, Limits, Outcome, Pass, PerPool, Pool, Predictor, Rows, State, Stats, Timing, TooLarge, TrainSettings,
    UpdateSettings, Value, Weight,
};
use anyhow::{Context, Result, ensure};
use half::{f16, slice::HalfFloatSliceExt};
use stages::{Stage, stages};
use std::{
    collections::{HashMap, VecDeque, hash_map::Entry},
    ops::{Range, RangeInclusive},
};

/// The outcome holds the pass's serial number, the loss and the gradient's norm, padded to 16 bytes.
const OUTCOME_BYTES: u64 = 16;

/// A differentiated graph loaded on a GPU.
pub struct GpuLearner {
    runner: Runner,
    selector: KernelSelector,
    train_settings: TrainSettings,
    vocab: usize,
    stages: Vec<Stage>,
    /// Each plan runs the launches of some phases, and then the report.
    plans: HashMap<RangeInclusive<Phase>, Vec<Dispatch>>,
    /// Each of the graph's groups of gradients, and the number of dispatches after which the group is complete.
    groups: Vec<(Vec<Part>, usize)>,
    tables: Tables,
    /// For each pass in flight, whether it updates.
    updates: VecDeque<bool>,
}

/// Some rows of a weight's state.
struct Part {
    buffer: Buffer,
    /// The same rows in f16, if the matrix units read them.
    f16_copy: Option<Buffer>,
    cols: usize,
    pitch: usize,
    /// The rows cover this range of the unpadded `[rows, cols]`.
    values: Range<usize>,
}

impl GpuLearner {
    /// `device` must have been opened for `variants`. Fails with [`TooLarge`] if training does not fit.
    pub fn new(device: &Device, variants: &Variants, graph: &Graph, train_settings: &TrainSettings) -> Result<Self> {
        Self::load(device, Target::on(device, variants, train_settings.math), graph, train_settings, true)
    }

    pub(super) fn load(
        device: &Device,
        target: Target,
        graph: &Graph,
        train_settings: &TrainSettings,
        fuse: bool,
    ) -> Result<Self> {
        let tile_rows = tile_rows(graph, &target);
        let (ref train_settings, vocab) = Limits::for_training(graph, train_settings)?;
        let (selector, stages) = stages(graph, train_settings, target, fuse)?;
        let layout = selector.training().layout;

        let plan = BufferPlan::new(
            stages.iter().map(|stage| stage.launches.iter().map(|(_, launch)| launch.clone()).collect()),
            !train_settings.keep_values,
        );
        let (footprint, slots) = (plan.footprint(graph), layout.rows);
        let whole = (
            footprint.weights + footprint.activations + footprint.slot[Pool::Pages] * slots as u64 + layout.bytes(),
            train_settings.memory.unwrap_or_else(|| device.adapter.memory()),
        );
        let largest = (plan.blocks.iter().copied().max().unwrap_or(0), selector.target.binding_limit);
        if let Some((needed, budget)) = [whole, largest].into_iter().find(|(needed, budget)| needed > budget) {
            return Err(TooLarge { needed, budget }.into());
        }

        let launches = Vec::from_iter(stages.iter().flat_map(|stage| stage.launches.clone()));
        let sizes = Sizes { table: layout.bytes(), outcome: OUTCOME_BYTES, slots: PerPool::from_fn(|_| slots) };
        let mut runner = Runner::load(device, graph, &plan, sizes, &launches, train_settings.profile)?;
        runner.memory.grow(Pool::Pages, slots)?;
        let mut learner = Self {
            runner,
            selector,
            train_settings: *train_settings,
            vocab,
            stages,
            plans: HashMap::new(),
            groups: Vec::new(),
            tables: Tables::new(layout, tile_rows),
            updates: Default::default(),
        };
        for weight in learner.selector.training().arenas.weights().collect::<Vec<_>>() {
            learner.write_state(weight, State::Weights, &graph[weight].to_f32())?;
            graph[weight].release();
        }
        for group in graph.gradient_groups() {
            let parts = group.weights.iter().map(|&weight| learner.parts(weight, State::Gradient)).collect::<Result<Vec<_>>>()?;
            let done = learner.stages.iter().position(|stage| stage.value >= Some(group.last)).context("an op has no stage")?;
            let dispatches = learner.stages[..=done].iter().map(|stage| stage.launches.len()).sum();
            learner.groups.push((parts.into_iter().flatten().collect(), dispatches));
        }
        Ok(learner)
    }

    fn parts(&self, weight: Weight, state: State) -> Result<Vec<Part>> {
        let (tensor, arenas) = (&self.selector.graph[weight], &self.selector.training().arenas);
        let (cols, places) = (tensor.cols(), arenas.places(weight));
        ensure!(!places.is_empty(), "{} is not trained", self.selector.graph.weights()[weight.0].name);
        arenas.method(&places[0]).check_has(state)?;
        let parts = places.iter().map(|place| {
            let values = place.rows.start * cols..place.rows.end.min(tensor.rows()) * cols;
            let f16_copy = arenas.f16_view(place).filter(|_| state == State::Weights);
            Part { buffer: arenas.view(place, state), f16_copy, cols, pitch: place.pitch, values }
        });
        Ok(parts.collect())
    }

    /// Starts the phases from `first` to that of `pass`, and gives `send` the groups of gradients.
    fn run(&mut self, batch: &Batch, first: Phase, pass: Pass, mut send: Option<&mut dyn FnMut(Vec<f32>)>) -> Result<()> {
        let phases = first..=match pass {
            Pass::Evaluate => Phase::Forward,
            Pass::Accumulate => Phase::Backward,
            Pass::Update(_) => Phase::Update,
        };
        if let Entry::Vacant(entry) = self.plans.entry(phases.clone()) {
            let (report, stages) = self.stages.split_last().context("every pass has a report")?;
            let launches = stages.iter().flat_map(|stage| &stage.launches).filter(|(_, launch)| phases.contains(&launch.phase));
            entry.insert(bind(&self.runner.device, &self.runner.memory, launches.chain(&report.launches).cloned())?);
        }
        let (plan, groups) = (&self.plans[&phases], if send.is_some() { &self.groups[..] } else { &[] });
        let cuts = Vec::from_iter([0].into_iter().chain(groups.iter().map(|(_, done)| *done)).chain([plan.len()]));
        let parts = Vec::from_iter(cuts.windows(2).map(|cut| &plan[cut[0]..cut[1]]));

        // The host waits for a group only once the work of the next is queued, so the GPU stays busy.
        let (device, mut travelling) = (self.runner.device.clone(), None);
        let mut receive = |group: Option<Gradients>| match (group, &mut send) {
            (Some(group), Some(send)) => group.finish(&device).map(send),
            _ => Ok(()),
        };
        let mut fetch =
            |index: usize, memory: &Memory| receive(travelling.replace(Gradients::start(&device, memory, &groups[index].0)?));
        self.tables.write(batch, pass);
        submit(&mut self.runner, &self.tables, batch, &parts, &mut fetch)?;
        self.updates.push_back(phases.contains(&Phase::Update));
        receive(travelling)
    }
}

/// Starts the dispatches of a `batch` whose `tables` have been written, and calls `between` after each part but the last.
fn submit(
    runner: &mut Runner,
    tables: &Tables,
    batch: &Batch,
    parts: &[&[Dispatch]],
    between: &mut dyn FnMut(usize, &Memory) -> Result<()>,
) -> Result<()> {
    let pairs = batch.lengths.iter().map(|length| length * (length + 1) / 2).sum();
    runner.submit_in_parts(parts, &tables.words, &|count| tables.count(count), pairs, OUTCOME_BYTES, between)
}

/// A group of gradients on its way to the host.
struct Gradients<'a>(Vec<(&'a Part, Download)>);

impl<'a> Gradients<'a> {
    fn start(device: &Device, memory: &Memory, parts: &'a [Part]) -> Result<Self> {
        let start = |part: &'a Part| {
            let binding = memory.binding(&part.buffer).context("an arena is missing")?;
            let bytes = 4 * part.values.len() / part.cols * part.pitch;
            Ok((part, device.start_download(binding.buffer, binding.offset, bytes as u64)?))
        };
        parts.iter().map(start).collect::<Result<_>>().map(Self)
    }

    fn finish(self, device: &Device) -> Result<Vec<f32>> {
        let mut values = Vec::with_capacity(self.0.iter().map(|(part, _)| part.values.len()).sum());
        for (&Part { cols, pitch, .. }, download) in self.0 {
            device.finish_download(download, |bytes| {
                bytemuck::cast_slice::<_, f32>(bytes).chunks(pitch).for_each(|row| values.extend(&row[..cols]));
            })?;
        }
        Ok(values)
    }
}

impl Learner for GpuLearner {
    fn device(&self) -> &str {
        &self.runner.name
    }

    fn passes_in_flight(&self) -> usize {
        self.runner.depth
    }

    fn submit(&mut self, batch: &Batch, pass: Pass) -> Result<()> {
        batch.check(&self.train_settings, self.vocab)?;
        self.run(batch, Phase::Forward, pass, None)
    }

    fn submit_and_send(&mut self, batch: &Batch, send: &mut dyn FnMut(Vec<f32>)) -> Result<()> {
        batch.check(&self.train_settings, self.vocab)?;
        self.run(batch, Phase::Forward, Pass::Accumulate, Some(send))
    }

    fn submit_update(&mut self, update: UpdateSettings) -> Result<()> {
        self.run(&Batch::default(), Phase::Update, Pass::Update(update), None)
    }

    fn collect(&mut self) -> Result<Outcome> {
        let updated = self.updates.pop_front() == Some(true);
        self.runner.collect(|words| Outcome {
            loss: f32::from_bits(words[0]),
            grad_norm: if updated { f32::from_bits(words[1]) } else { 0.0 },
        })
    }

    fn losses(&mut self) -> Result<Vec<f32>> {
        let rows = self.tables.count(Count::Rows(Rows::Tokens));
        self.runner.memory.read(&self.selector.losses(), 1, rows, rows)?.context("the losses are missing")
    }

    fn predictor(&mut self) -> Result<Predictor<'_>> {
        let mut plans = HashMap::new();
        Ok(Predictor::Logits(Box::new(move |ids| self.logits_after(ids, &mut plans))))
    }

    fn read_state(&mut self, weight: Weight, state: State) -> Result<Vec<f32>> {
        let mut values = Vec::new();
        for Part { buffer, cols, pitch, values: part, .. } in self.parts(weight, state)? {
            values.append(&mut self.runner.memory.read(&buffer, part.len() / cols, cols, pitch)?.context("an arena is missing")?);
        }
        Ok(values)
    }

    fn write_state(&mut self, weight: Weight, state: State, values: &[f32]) -> Result<()> {
        let (rows, cols) = (self.selector.graph[weight].rows(), self.selector.graph[weight].cols());
        ensure!(values.len() == rows * cols, "{} values do not fill {rows}×{cols}", values.len());
        for Part { buffer, f16_copy, pitch, values: part, .. } in self.parts(weight, state)? {
            self.runner.memory.write_rows(&buffer, &values[part.clone()], cols, pitch)?;
            if let Some(copy) = f16_copy {
                let mut words = vec![0.0f32; part.len() / cols * pitch / 2];
                for (halves, row) in
                    bytemuck::cast_slice_mut::<_, f16>(&mut words).chunks_mut(pitch).zip(values[part].chunks(cols))
                {
                    halves[..cols].convert_from_f32_slice(row);
                }
                self.runner.memory.write_rows(&copy, &words, pitch / 2, pitch / 2)?;
            }
        }
        Ok(())
    }

    fn read(&mut self, value: Value) -> Result<Option<Vec<f32>>> {
        let node = &self.selector.graph[value];
        let (rows, width) = (self.tables.count(Count::Rows(node.rows)), node.width);
        if self.train_settings.keep_values {
            self.runner.memory.read(&self.selector.result(value), rows, width, width.next_multiple_of(4))
        } else {
            Ok(None)
        }
    }

    fn stats(&self) -> Stats {
        self.runner.stats()
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        self.runner.take_timings()
    }
}
