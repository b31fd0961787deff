//! Times each dispatch with the GPU's own clock.

use super::Device;
use crate::graph::{Cost, Lane, Timing};
use anyhow::{Result, ensure};
use std::time::{Duration, Instant};
use wgpu::{BufferUsages, QUERY_SET_MAX_QUERIES};

/// Each has a start and an end.
const DISPATCHES_IN_SET: usize = QUERY_SET_MAX_QUERIES as usize / 2;

pub struct Profiler {
    device: Device,
    /// As many as the longest step has needed.
    queries: Vec<wgpu::QuerySet>,
    ticks: wgpu::Buffer,
    /// The dispatches of the step in flight.
    dispatches: Vec<(String, Cost)>,
    pub timings: Vec<Timing>,
}

impl Profiler {
    pub fn new(device: &Device) -> Result<Self> {
        ensure!(
            device.raw.features().contains(wgpu::Features::TIMESTAMP_QUERY),
            "{} has no timestamps to profile with",
            device.adapter.name()
        );
        let ticks = device.buffer(16 * DISPATCHES_IN_SET as u64, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        Ok(Self { device: device.clone(), queries: Vec::new(), ticks, dispatches: Vec::new(), timings: Vec::new() })
    }

    /// Where the pass of one more dispatch writes its start and end.
    pub fn timestamps(&mut self, name: &str, cost: Cost) -> wgpu::ComputePassTimestampWrites<'_> {
        let (set, first) = (self.dispatches.len() / DISPATCHES_IN_SET, 2 * (self.dispatches.len() % DISPATCHES_IN_SET) as u32);
        if set == self.queries.len() {
            let descriptor =
                wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: QUERY_SET_MAX_QUERIES };
            self.queries.push(self.device.raw.create_query_set(&descriptor));
        }
        self.dispatches.push((name.to_owned(), cost));
        wgpu::ComputePassTimestampWrites {
            query_set: &self.queries[set],
            beginning_of_pass_write_index: Some(first),
            end_of_pass_write_index: Some(first + 1),
        }
    }

    pub fn host(&mut self, name: &str, start: Instant) {
        self.timings.push(Timing {
            name: name.to_owned(),
            lane: Lane::Host,
            start,
            duration: start.elapsed(),
            cost: Cost::default(),
        });
    }

    /// Reads the timestamps of a step that has just finished, and lines the two clocks up at its end.
    pub fn gather(&mut self) -> Result<()> {
        let (now, device, mut ticks) = (Instant::now(), &self.device, Vec::new());
        for (queries, dispatches) in self.queries.iter().zip(self.dispatches.chunks(DISPATCHES_IN_SET)) {
            let mut encoder = device.encoder();
            encoder.resolve_query_set(queries, 0..2 * dispatches.len() as u32, &self.ticks, 0);
            device.submit(encoder)?;
            ticks.extend(device.download::<[u64; 2]>(&self.ticks, 0, 16 * dispatches.len() as u64)?);
        }

        // Metal on macOS 26 offers timestamps, and leaves them all at zero.
        ensure!(
            ticks.as_flattened().iter().any(|&tick| tick != 0),
            "{} gives only zeros as timestamps, so its kernels cannot be timed; run without profiling or tracing",
            device.adapter.name()
        );

        let period = f64::from(device.queue.get_timestamp_period());
        let between = |start: u64, end: u64| Duration::from_nanos((end.saturating_sub(start) as f64 * period) as u64);
        let last = ticks.last().map_or(0, |ticks| ticks[1]);
        self.timings.extend(self.dispatches.drain(..).zip(ticks).map(|((name, cost), [start, end])| Timing {
            name,
            cost,
            lane: Lane::Device,
            start: now.checked_sub(between(start, last)).unwrap_or(now),
            duration: between(start, end),
        }));
        Ok(())
    }
}
