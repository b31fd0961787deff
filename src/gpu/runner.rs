//! Records bound dispatches into command buffers, a layer or a few at a time, and keeps several steps in flight.

use super::{
    Device,
    breadcrumbs::Breadcrumbs,
    buffer::Buffer,
    flight::Flight,
    memory::{Memory, Sizes},
    plan::BufferPlan,
    profile::Profiler,
    program::{Dispatch, Staged},
    shader::FOLD,
    table::Count,
};
use crate::graph::{Graph, Stats, Timing};
use anyhow::{Context, Result};
use std::{collections::VecDeque, time::Instant};

/// One runs, one is queued behind it, and the host records a third.
const STEPS_IN_FLIGHT: usize = 3;
/// After this many multiplications, the next layer starts a new submission. Decode steps of small models need only one.
const LAYER_WORK: u64 = 1 << 31;
/// After this many, the next dispatch does. A slow GPU takes a tenth of its watchdog's two seconds over them.
const MAX_WORK: u64 = 1 << 35;
/// Profiling makes a pass of each dispatch. On Metal each pass takes command buffers, and 4,096 of those lose the device.
const MAX_PASSES: usize = 512;

pub struct Runner {
    pub device: Device,
    pub name: String,
    pub memory: Memory,
    /// Steps that may be in flight.
    pub depth: usize,
    pub breadcrumbs: Breadcrumbs,
    idle: Vec<Flight>,
    flying: VecDeque<Flight>,
    profiler: Option<Profiler>,
    stats: Stats,
}

impl Runner {
    /// Allocates the plan and uploads its weights, while the shaders of the `first` launches compile.
    pub fn load(
        device: &Device,
        graph: &Graph,
        plan: &BufferPlan,
        sizes: Sizes,
        first: &[Staged],
        profile: bool,
    ) -> Result<Self> {
        let (memory, compiled) = rayon::join(
            || Memory::new(device, graph, plan, sizes),
            || device.precompile(first.iter().map(|(_, launch)| &launch.shader)),
        );
        let depth = if profile { 1 } else { STEPS_IN_FLIGHT };
        Ok(Self {
            device: device.clone(),
            name: device.adapter.name(),
            memory: compiled.and(memory)?,
            depth,
            idle: (0..depth).map(|_| Flight::new(device, sizes)).collect::<Result<_>>()?,
            flying: VecDeque::with_capacity(depth),
            breadcrumbs: Breadcrumbs::new(device)?,
            profiler: profile.then(|| Profiler::new(device)).transpose()?,
            stats: Stats::default(),
        })
    }

    /// Starts a step. `table` begins with its serial, and it has `pairs` pairs of a query and a key.
    pub fn submit(
        &mut self,
        plan: &[Dispatch],
        table: &[u32],
        count: &dyn Fn(Count) -> usize,
        pairs: usize,
        outcome_bytes: u64,
    ) -> Result<()> {
        self.submit_in_parts(&[plan], table, count, pairs, outcome_bytes, &mut |_, _| Ok(()))
    }

    /// The same, but once each part before the last is submitted, `between` gets its index.
    pub fn submit_in_parts(
        &mut self,
        parts: &[&[Dispatch]],
        table: &[u32],
        count: &dyn Fn(Count) -> usize,
        pairs: usize,
        outcome_bytes: u64,
        between: &mut dyn FnMut(usize, &Memory) -> Result<()>,
    ) -> Result<()> {
        let start = Instant::now();
        self.device.check()?;
        self.memory.flush()?;
        let mut flight = self.idle.pop().context("too many steps in flight")?;
        let mut encoder = self.device.encoder();
        flight.begin(&mut encoder, table, self.memory.binding(&Buffer::Table).context("every plan has a table")?.buffer)?;
        self.stats = Stats::default();
        let breadcrumbs_before = self.breadcrumbs.expected;
        for (index, part) in parts.iter().enumerate() {
            let pass = self.record(&mut encoder, part, count, pairs)?;
            if index + 1 < parts.len() {
                self.breadcrumbs.end(pass);
                self.device.submit(std::mem::replace(&mut encoder, self.device.encoder()))?;
                between(index, &self.memory)?;
            }
        }
        let outcome = self.memory.binding(&Buffer::Outcome).context("every plan has an outcome")?.buffer;
        let breadcrumbs = (self.breadcrumbs.expected != breadcrumbs_before).then_some(&self.breadcrumbs);
        flight.launch(&self.device, encoder, outcome, outcome_bytes, breadcrumbs)?;
        self.flying.push_back(flight);
        if let Some(profiler) = &mut self.profiler {
            profiler.host("record", start);
        }
        Ok(())
    }

    /// Waits for the oldest step, and reads the words that follow its serial.
    pub fn collect<T>(&mut self, read: impl FnOnce(&[u32]) -> T) -> Result<T> {
        let start = Instant::now();
        let mut flight = self.flying.pop_front().context("no step is in flight")?;
        let result = flight.land(&self.device, read)?;
        self.idle.push(flight);
        if let Some(profiler) = &mut self.profiler {
            profiler.host("wait", start);
            profiler.gather()?;
        }
        Ok(result)
    }

    pub fn stats(&self) -> Stats {
        Stats { bytes: self.memory.bytes, allocations: self.memory.allocations, ..self.stats }
    }

    pub fn take_timings(&mut self) -> Vec<Timing> {
        self.profiler.as_mut().map(|profiler| std::mem::take(&mut profiler.timings)).unwrap_or_default()
    }

    /// Leaves the last layers in `encoder`, not yet submitted, and returns their pass.
    fn record(
        &mut self,
        encoder: &mut wgpu::CommandEncoder,
        plan: &[Dispatch],
        count: &dyn Fn(Count) -> usize,
        pairs: usize,
    ) -> Result<Option<wgpu::ComputePass<'static>>> {
        let (mut pass, mut passes, mut work) = (None, 0, 0);
        for layer in plan.chunk_by(|a, b| a.layer == b.layer) {
            let mut recorded = 0;
            for dispatch in layer {
                let count = count(dispatch.grid.count);
                let groups = count.div_ceil(dispatch.grid.per) * dispatch.grid.times;
                if groups == 0 {
                    continue;
                }
                if passes == MAX_PASSES || work >= if recorded == 0 { LAYER_WORK } else { MAX_WORK } {
                    self.breadcrumbs.end(pass.take());
                    (passes, work) = (0, 0);
                    self.device.submit(std::mem::replace(encoder, self.device.encoder()))?;
                }
                // Timestamps are portable only at the ends of a pass.
                let timestamp_writes =
                    self.profiler.as_mut().map(|profiler| profiler.timestamps(&dispatch.name, dispatch.grid.cost(count, pairs)));
                if timestamp_writes.is_some() {
                    // Only Metal needs a breadcrumb between two passes, and it counts towards the kernel's time.
                    self.breadcrumbs.end(pass.take().filter(|_| self.device.adapter.info.backend == wgpu::Backend::Metal));
                    passes += 1;
                }
                let descriptor = wgpu::ComputePassDescriptor { label: None, timestamp_writes };
                let pass = pass.get_or_insert_with(|| encoder.begin_compute_pass(&descriptor).forget_lifetime());
                pass.set_pipeline(&dispatch.pipeline);
                pass.set_bind_group(0, &dispatch.bindings, &[]);
                pass.dispatch_workgroups(groups.min(FOLD) as u32, groups.div_ceil(FOLD) as u32, 1);
                work += dispatch.grid.multiplications(count, pairs);
                recorded += 1;
            }
            self.stats.dispatches += recorded;
            if layer[0].layer.is_some() {
                self.stats.layer_dispatches = self.stats.layer_dispatches.max(recorded);
            }
        }
        Ok(pass)
    }
}
