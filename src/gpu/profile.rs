//! Times each dispatch with the GPU's own clock.

use super::Device;
use crate::graph::{Cost, Lane, Timing};
use anyhow::{Result, ensure};
use std::time::{Duration, Instant};
use wgpu::{BufferUsages, QUERY_SET_MAX_QUERIES};

const BYTES: u64 = 8 * QUERY_SET_MAX_QUERIES as u64;

pub struct Profiler {
    queries: wgpu::QuerySet,
    ticks: wgpu::Buffer,
    /// The dispatches of the step in flight.
    dispatches: Vec<(String, Cost)>,
    pub timings: Vec<Timing>,
}

impl Profiler {
    pub const MOST_DISPATCHES: usize = QUERY_SET_MAX_QUERIES as usize / 2;

    pub fn new(device: &Device) -> Result<Self> {
        ensure!(
            device.raw.features().contains(wgpu::Features::TIMESTAMP_QUERY),
            "{} has no timestamps to profile with",
            device.adapter.name()
        );
        let descriptor = wgpu::QuerySetDescriptor { label: None, ty: wgpu::QueryType::Timestamp, count: QUERY_SET_MAX_QUERIES };
        let ticks = device.buffer(BYTES, BufferUsages::QUERY_RESOLVE | BufferUsages::COPY_SRC)?;
        Ok(Self { queries: device.raw.create_query_set(&descriptor), ticks, dispatches: Vec::new(), timings: Vec::new() })
    }

    /// Where the pass of one more dispatch writes its start and end.
    pub fn timestamps(&mut self, name: &str, cost: Cost) -> wgpu::ComputePassTimestampWrites<'_> {
        let first = 2 * self.dispatches.len() as u32;
        self.dispatches.push((name.to_owned(), cost));
        wgpu::ComputePassTimestampWrites {
            query_set: &self.queries,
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
    pub fn gather(&mut self, device: &Device) -> Result<()> {
        let (now, count) = (Instant::now(), 2 * self.dispatches.len() as u32);
        let mut encoder = device.encoder();
        encoder.resolve_query_set(&self.queries, 0..count, &self.ticks, 0);
        device.submit(encoder)?;
        let ticks: Vec<[u64; 2]> = device.download(&self.ticks, 0, 8 * u64::from(count))?;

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
