//! The GPU's learner: plans a differentiated graph once, then replays the plan for every pass.

pub(super) mod arenas;
pub(super) mod table;

use super::{
    Device, Variants,
    buffer::Buffer,
    fuse::{self, Fusion},
    kernels::{Chooser, Launch, Phase, Target, Training, class_of, tile_rows},
    memory::{Memory, Sizes},
    plan::BufferPlan,
    program::{Dispatch, Staged, bind, check_support},
    runner::Runner,
    table::Count,
};
use crate::graph::{
    Batch, Graph, Learner, Lesson, Limits, Op, Outcome, PAGE, Pass, State, Stats, Timing, TooLarge, Value, Weight,
};
use anyhow::{Context, Result, ensure};
use arenas::Arenas;
use std::{
    collections::{HashMap, HashSet, VecDeque, hash_map::Entry},
    ops::Range,
};
use table::{Layout, Tables};

/// The most bytes of logits at a time: enough rows to fill a large GPU.
const SLICE_BYTES: u64 = 256 << 20;
/// The serial, the loss and the norm.
const OUTCOME_BYTES: u64 = 16;

/// A differentiated graph loaded on a GPU.
pub struct GpuLearner {
    runner: Runner,
    chooser: Chooser,
    arenas: Arenas,
    lesson: Lesson,
    vocab: usize,
    launches: Vec<Staged>,
    plans: HashMap<Phase, Vec<Dispatch>>,
    tables: Tables,
    /// For each pass in flight, whether it updates.
    updates: VecDeque<bool>,
}

/// The launches of an update, in stages. The other passes run some of them.
pub(super) fn stages(graph: &Graph, lesson: &Lesson, target: Target, fuse: bool) -> Result<(Chooser, Vec<Vec<Staged>>)> {
    check_support(graph)?;
    let head = graph.nodes().iter().find_map(|node| if let Op::Classify { head, .. } = node.op { Some(head) } else { None });
    let logits = 4 * graph[head.context("only a differentiated graph can be trained")?].rows().next_multiple_of(32) as u64;
    let rows = lesson.rows.next_multiple_of(Layout::ROW_STEP);
    let slice_rows = ((SLICE_BYTES.min(target.binding_limit) / logits) as usize / Layout::ROW_STEP).max(1) * Layout::ROW_STEP;
    let training =
        Training { arenas: Arenas::new(graph, target.binding_limit), layout: Layout { rows, slice_rows: slice_rows.min(rows) } };
    let chooser = Chooser { graph: graph.clone(), target, rows, picks: 0, training: Some(training) };

    let (mut phase, mut done) = (Phase::Forward, HashSet::new());
    let mut stages = Vec::new();
    for task in fuse::tasks(graph, if fuse { Fusion::Training } else { Fusion::None }) {
        let node = &graph[task.value];
        let launches =
            chooser.launches(&task, class_of(rows)).into_iter().map(|launch| Launch { phase: launch.phase.max(phase), ..launch });
        let needed = launches.filter(|launch| !launch.reusable || done.insert((launch.shader.clone(), launch.buffers.clone())));
        stages.push(needed.map(|launch| (node.layer, launch)).collect());
        if matches!(node.op, Op::Classify { .. }) {
            phase = Phase::Backward;
        }
    }
    stages.push(chooser.update().into_iter().map(|launch| (None, launch)).collect());
    Ok((chooser, stages))
}

impl GpuLearner {
    /// `device` must have been opened for `variants`. Fails with [`TooLarge`] if the lesson does not fit.
    pub fn new(device: &Device, variants: &Variants, graph: &Graph, lesson: &Lesson) -> Result<Self> {
        Self::load(device, Target::new(&device.adapter, variants, lesson.math), graph, lesson, true)
    }

    pub(super) fn load(device: &Device, target: Target, graph: &Graph, lesson: &Lesson, fuse: bool) -> Result<Self> {
        let attends = graph.nodes().iter().any(|node| matches!(node.op, Op::Attention { .. }));
        let tile_rows =
            tile_rows(graph).or((!attends).then_some(PAGE)).context("the GPU trains heads of at most 128 channels")?;
        let (ref lesson, vocab) = Limits::for_lesson(graph, lesson)?;
        let (chooser, stages) = stages(graph, lesson, target, fuse)?;
        let Some(Training { arenas, layout }) = chooser.training.clone() else { unreachable!("`stages` sets it") };

        let plan = BufferPlan::new(
            stages.iter().map(|stage| stage.iter().map(|(_, launch)| launch.clone()).collect()),
            !lesson.keep_values,
        );
        let (footprint, cells) = (plan.footprint(graph), layout.rows);
        let whole = (
            footprint.weights + footprint.activations + footprint.cell * cells as u64 + layout.bytes(),
            lesson.memory.unwrap_or_else(|| device.adapter.memory()),
        );
        let largest = (plan.blocks.iter().copied().max().unwrap_or(0), chooser.target.binding_limit);
        if let Some((needed, budget)) = [whole, largest].into_iter().find(|(needed, budget)| needed > budget) {
            return Err(TooLarge { needed, budget }.into());
        }

        let (launches, sizes) = (stages.concat(), Sizes { table: layout.bytes(), outcome: OUTCOME_BYTES, cells });
        let (memory, compiled) = rayon::join(
            || Memory::new(device, graph, &plan, sizes),
            || device.precompile(launches.iter().map(|(_, launch)| &launch.shader)),
        );
        let mut runner = Runner::new(device, compiled.and(memory)?, sizes, lesson.profile)?;
        runner.memory.grow(cells)?;
        let tables = Tables::new(layout, tile_rows);
        let mut learner = Self {
            runner,
            chooser,
            arenas,
            lesson: *lesson,
            vocab,
            launches,
            plans: HashMap::new(),
            tables,
            updates: Default::default(),
        };
        for weight in learner.arenas.weights().collect::<Vec<_>>() {
            learner.write_state(weight, State::Weights, &graph[weight].to_f32())?;
            graph[weight].release();
        }
        Ok(learner)
    }

    /// Each part of a weight's state with its pitch, and where its rows are in the unpadded `[rows, cols]`.
    fn parts(&self, weight: Weight, state: State) -> Result<Vec<(Buffer, usize, Range<usize>)>> {
        let (tensor, places) = (&self.chooser.graph[weight], self.arenas.places(weight));
        ensure!(!places.is_empty(), "{} is not trained", self.chooser.graph.weights()[weight.0].name);
        let values = |rows: &Range<usize>| rows.start * tensor.cols()..rows.end.min(tensor.rows()) * tensor.cols();
        Ok(places.iter().map(|place| (self.arenas.view(place, state), place.pitch, values(&place.rows))).collect())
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
        batch.check(&self.lesson, self.vocab)?;
        let phase = match pass {
            Pass::Evaluate => Phase::Forward,
            Pass::Accumulate => Phase::Backward,
            Pass::Update(_) => Phase::Update,
        };
        if let Entry::Vacant(entry) = self.plans.entry(phase) {
            let launches = self.launches.iter().filter(|(_, launch)| launch.phase <= phase).cloned();
            entry.insert(bind(&self.runner.device, &self.runner.memory, launches)?);
        }
        self.tables.write(batch, pass);
        let pairs = batch.lengths.iter().map(|length| length * length).sum();
        self.runner.submit(&self.plans[&phase], &self.tables.words, &|count| self.tables.count(count), pairs, OUTCOME_BYTES)?;
        self.updates.push_back(phase == Phase::Update);
        Ok(())
    }

    fn collect(&mut self) -> Result<Outcome> {
        let updated = self.updates.pop_front() == Some(true);
        self.runner.collect(|words| Outcome {
            loss: f32::from_bits(words[0]),
            grad_norm: if updated { f32::from_bits(words[1]) } else { 0.0 },
        })
    }

    fn read_state(&mut self, weight: Weight, state: State) -> Result<Vec<f32>> {
        let (cols, mut values) = (self.chooser.graph[weight].cols(), Vec::new());
        for (buffer, pitch, part) in self.parts(weight, state)? {
            values.append(&mut self.runner.memory.read(&buffer, part.len() / cols, cols, pitch)?.context("an arena is missing")?);
        }
        Ok(values)
    }

    fn write_state(&mut self, weight: Weight, state: State, values: &[f32]) -> Result<()> {
        let (rows, cols) = (self.chooser.graph[weight].rows(), self.chooser.graph[weight].cols());
        ensure!(values.len() == rows * cols, "{} values do not fill {rows}×{cols}", values.len());
        for (buffer, pitch, part) in self.parts(weight, state)? {
            self.runner.memory.write_rows(&buffer, &values[part], cols, pitch)?;
        }
        Ok(())
    }

    fn read(&mut self, value: Value) -> Result<Option<Vec<f32>>> {
        let node = &self.chooser.graph[value];
        let (rows, width) = (self.tables.count(Count::Rows(node.rows)), node.width);
        if self.lesson.keep_values {
            self.runner.memory.read(&self.chooser.result(value), rows, width, width.next_multiple_of(4))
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
