//! The CPU back end: runs a graph op by op, unfused, with SIMD on all cores.
//!
//! No result depends on the number of threads, which `RAYON_NUM_THREADS` sets. Under [`Math::Fast`], the cache and the
//! activations that meet int8 weights are 16-bit integers with a scale for each row.

mod attention;
mod buffer;
mod cache;
mod linear;
mod number;
mod plan;
mod pool;
mod rowwise;
mod sample;
mod sequences;
mod simd;
#[cfg(test)]
mod tests;
mod weights;

use crate::graph::{
    Backend, Capacity, Choice, Footprint, Graph, Lane, Lookup, Math, Node, Norm, Op, PAGE, Rope, Rows, Rule, Settings, Stats,
    Step, Timing, Value, Weight,
};
use anyhow::{Result, ensure};
use attention::Attention;
use buffer::Buffer;
use cache::Cache;
use fearless_simd::{Level, dispatch};
use linear::Linear;
use plan::Plan;
use pool::Pool;
use rowwise::Rowwise;
use sequences::{Sequences, locate};
use std::time::Instant;
use weights::Weights;

/// A graph that is ready to run on this machine's processor.
pub struct Cpu {
    device: String,
    settings: Settings,
    capacity: Capacity,
    nodes: Vec<Node>,
    weights: Weights,
    workers: Workers,

    /// The buffer of each value.
    homes: Vec<usize>,
    /// One is `None` while an op writes to it.
    buffers: Vec<Option<Buffer>>,
    staging: Buffer,
    /// One for each attention op, in order.
    caches: Vec<Cache>,
    sequences: Sequences,

    /// The latest step's token for each row.
    ids: Vec<u32>,
    /// The turns of `turned` for each row, which layers share.
    turns: Vec<[f32; 2]>,
    turned: Option<Rope>,
    picks: usize,
    choices: Vec<Choice>,
    uncollected: bool,

    footprint: Footprint,
    stats: Stats,
    timings: Vec<Timing>,
}

/// What every kernel runs on.
struct Workers {
    level: Level,
    pool: Pool,
}

impl Cpu {
    /// Fails if the weights, the activations and one page of the cache do not fit in memory.
    pub fn new(graph: &Graph, settings: &Settings) -> Result<Self> {
        Self::on(graph, settings, Level::new(), rayon::current_num_threads())
    }

    /// This machine's processor, in words.
    pub fn name() -> String {
        describe(Level::new(), rayon::current_num_threads())
    }

    fn on(graph: &Graph, settings: &Settings, level: Level, threads: usize) -> Result<Self> {
        ensure!(!graph.nodes().is_empty(), "the graph has no ops");
        let plan = Plan::new(graph, settings);
        let footprint = plan.footprint(graph, threads);
        let pages = footprint.pages(settings.cells, settings.memory.unwrap_or_else(Footprint::shared_budget), "the CPU")?;
        let layers = graph.nodes().chunk_by(|a, b| a.layer == b.layer).filter(|ops| ops[0].layer.is_some());
        Ok(Self {
            device: describe(level, threads),
            settings: settings.clone(),
            capacity: Capacity { rows: settings.rows, picks: settings.picks, pages, steps: 1 },
            nodes: graph.nodes().to_vec(),
            weights: Weights::new(graph)?,
            workers: Workers { level, pool: Pool::new(threads, Plan::scratch(graph, pages * PAGE))? },
            buffers: plan.buffers.iter().map(|&bytes| Buffer::new(bytes).map(Some)).collect::<Result<_>>()?,
            staging: Buffer::new(plan.staging)?,
            caches: plan.caches.iter().map(|&(heads, cell)| Cache::new(heads, pages, cell)).collect::<Result<_>>()?,
            sequences: Sequences::new(pages * PAGE)?,
            ids: Vec::with_capacity(settings.rows),
            turns: Vec::with_capacity(plan.turns / size_of::<[f32; 2]>()),
            turned: None,
            picks: 0,
            choices: Vec::with_capacity(settings.picks),
            uncollected: false,
            footprint,
            stats: Stats {
                bytes: footprint.weights + footprint.activations,
                allocations: (plan.buffers.len() + plan.caches.len()) as u64,
                dispatches: graph.nodes().len(),
                layer_dispatches: layers.map(<[_]>::len).max().unwrap_or(0),
            },
            homes: plan.homes,
            timings: Vec::new(),
        })
    }

    /// Does what [`Backend::submit`] does, and calls `after` with each op's result as `[rows, width]`. Later ops see
    /// whatever it leaves there.
    pub fn run_with(&mut self, step: &Step, after: &mut dyn FnMut(Value, &mut [f32]) -> Result<()>) -> Result<()> {
        self.check(step)?;
        (self.picks, self.turned, self.uncollected) = (step.picks.len(), None, false);
        self.sequences.enter(step, &mut self.ids)?;
        let Footprint { weights, activations, cell } = self.footprint;
        self.stats.bytes = self.stats.bytes.max(weights + activations + cell * step.cells_needed() as u64);

        let mut cache = 0;
        for value in (0..self.nodes.len()).map(Value) {
            let mut buffer = self.buffers[self.homes[value.0]].take().expect("an earlier step panicked");
            let y = &mut buffer.get_mut()[..self.len(value)];
            let result = self.timed(self.nodes[value.0].op.name(), |cpu| cpu.run_op(value, step, &mut cache, y));
            let result = result.and_then(|()| after(value, y));
            self.buffers[self.homes[value.0]] = Some(buffer);
            result?;
        }
        self.timed("sample", |cpu| cpu.choose(step));
        self.uncollected = true;
        Ok(())
    }

    fn check(&self, step: &Step) -> Result<()> {
        let Capacity { rows, picks, pages, .. } = self.capacity;
        let cells = step.spans.iter().map(|span| span.end()).fold(step.cells_needed(), usize::max);
        let fits = step.tokens.len() <= rows && step.picks.len() <= picks && cells <= pages * PAGE;
        ensure!(fits, "a step is over the capacity of {rows} rows, {picks} picks and {pages} pages");
        let vocabulary = self.nodes[self.nodes.len() - 1].width;
        for pick in &step.picks {
            ensure!(pick.row < step.tokens.len(), "a pick names row {} of {}", pick.row, step.tokens.len());
            if let Rule::Score(id) = pick.rule {
                ensure!((id as usize) < vocabulary, "token id {id} is out of range: the model has {vocabulary} tokens");
            }
        }
        Ok(())
    }

    /// `cache` counts the attention ops so far.
    fn run_op(&mut self, value: Value, step: &Step, cache: &mut usize, y: &mut [f32]) -> Result<()> {
        let Node { ref op, width, rows, .. } = self.nodes[value.0];
        let input = |x: Value| read(&self.buffers[self.homes[x.0]], step.count(self.nodes[x.0].rows) * self.nodes[x.0].width);
        let vector = |weight: Weight| self.weights.vector(weight);
        let (workers, math) = (&mut self.workers, self.settings.math);
        match *op {
            _ if step.count(rows) == 0 => {}
            Op::Embed { table, by } => {
                let table = self.weights.matrix(table);
                for (row, y) in y.chunks_mut(width).enumerate() {
                    let (what, index) = match by {
                        Lookup::Token => ("token id", self.ids[row] as usize),
                        Lookup::Position => ("position", locate(step, row).1),
                    };
                    ensure!(index < table.rows, "{what} {index} is out of range: the model has {}", table.rows);
                    table.dtype.decode(table.slice(index..index + 1).bytes, y);
                }
            }
            Op::Linear { x, weight, bias } => {
                let linear = Linear { x: input(x), weight: self.weights.matrix(weight), bias: bias.map(vector) };
                linear.run(workers, math, self.staging.get_mut(), y);
            }
            Op::Norm { x, norm: Norm { gain, bias, eps } } => {
                Rowwise::Norm { x: input(x), gain: vector(gain), bias: bias.map(vector), eps }.run(workers, y, width);
            }
            Op::Rope { x, ref rope } => {
                if self.turned.as_ref() != Some(rope) {
                    self.turns.clear();
                    self.turns.extend(step.spans.iter().flat_map(|span| span.positions()).flat_map(|(_, at)| rope.turns(at)));
                    self.turned = Some(rope.clone());
                }
                Rowwise::Rope { x: input(x), rope, turns: &self.turns }.run(workers, y, width);
            }
            Op::Attention { q, k, v, heads } => {
                let attention = Attention { step, heads, q: input(q), k: input(k), v: input(v) };
                match math {
                    Math::Fast => attention.run::<i16>(workers, &mut self.caches[*cache], y),
                    Math::Exact => attention.run::<f32>(workers, &mut self.caches[*cache], y),
                }
                *cache += 1;
            }
            Op::Gelu { x } => Rowwise::Gelu { x: input(x) }.run(workers, y, width),
            Op::GatedSilu { gate, up } => Rowwise::GatedSilu { gate: input(gate), up: input(up) }.run(workers, y, width),
            Op::Add { a, b } => Rowwise::Add { a: input(a), b: input(b) }.run(workers, y, width),
            Op::Classify { .. }
            | Op::LinearGrad { .. }
            | Op::NormGrad { .. }
            | Op::GeluGrad { .. }
            | Op::GateGrad { .. }
            | Op::HeadDots { .. }
            | Op::AttentionGrad { .. }
            | Op::Accumulate { .. } => anyhow::bail!("{} runs only in training", op.name()),
            Op::SelectRows { x } => {
                for (pick, y) in step.picks.iter().zip(y.chunks_mut(width)) {
                    y.copy_from_slice(&input(x)[pick.row * width..][..width]);
                }
            }
        }
        Ok(())
    }

    fn choose(&mut self, step: &Step) {
        let last = self.nodes.len() - 1;
        let Node { width, rows, .. } = self.nodes[last];
        let count = if rows == Rows::Picks { step.picks.len() } else { 0 };
        let logits = read(&self.buffers[self.homes[last]], count * width);
        self.choices.resize(count, Choice { token: 0, logprob: f32::NAN });
        let Workers { level, pool } = &mut self.workers;
        pool.tiles(&mut self.choices, 1, [1, 1], |mut tile, scratch| {
            let at = tile.rows().start;
            let (logits, history) = (&logits[at * width..][..width], self.sequences.history(step, step.picks[at].row));
            tile.row(at)[0] = dispatch!(*level, simd => sample::choose(simd, logits, step.picks[at].rule, history, scratch));
        });
        self.sequences.note_choices(step, &self.choices);
    }

    /// The floats in a value of the latest step.
    fn len(&self, value: Value) -> usize {
        let Node { width, rows, .. } = self.nodes[value.0];
        width * if rows == Rows::Tokens { self.ids.len() } else { self.picks }
    }

    fn timed<T>(&mut self, name: &str, work: impl FnOnce(&mut Self) -> T) -> T {
        let start = self.settings.profile.then(Instant::now);
        let result = work(self);
        self.timings.extend(start.map(|start| Timing {
            duration: start.elapsed(),
            name: name.into(),
            lane: Lane::Device,
            start,
        }));
        result
    }
}

fn describe(level: Level, threads: usize) -> String {
    format!("CPU ({}, {threads} thread{})", simd::level_name(level), if threads == 1 { "" } else { "s" })
}

fn read(buffer: &Option<Buffer>, len: usize) -> &[f32] {
    &buffer.as_ref().expect("no op writes to its own input").get()[..len]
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
        let kept = self.settings.keep_values || value.0 + 1 == self.nodes.len();
        Ok(kept.then(|| read(&self.buffers[self.homes[value.0]], self.len(value)).to_vec()))
    }

    fn stats(&self) -> Stats {
        self.stats
    }

    fn take_timings(&mut self) -> Vec<Timing> {
        std::mem::take(&mut self.timings)
    }
}
