//! The buffers themselves: allocates a plan, uploads the weights and grows the cache.

use super::{
    Device,
    buffer::{Buffer, Contents, SMALLEST, Weights},
    plan::BufferPlan,
    table::Table,
};
use crate::graph::{Capacity, Graph, PAGE, Pairing, Rope};
use anyhow::Result;
use std::collections::HashMap;
use wgpu::BufferUsages;

/// Weights travel in slices of this size, so that the host never holds a second copy of the model.
const SLICE_BYTES: u64 = 8 << 20;
/// The cache starts at this size and doubles, so that a long context costs nothing until it is used.
const FIRST_CELLS: usize = 1024;

pub struct Memory {
    device: Device,
    buffers: HashMap<Buffer, wgpu::Buffer>,
    cells: usize,
    most_cells: usize,
    staged: u64,
    pub bytes: u64,
    pub allocations: u64,
}

impl Memory {
    pub fn new(device: &Device, graph: &Graph, plan: &BufferPlan, capacity: Capacity) -> Result<Self> {
        let most_cells = capacity.pages * PAGE;
        let cells = most_cells.min(FIRST_CELLS);
        let mut memory =
            Self { device: device.clone(), buffers: HashMap::new(), cells, most_cells, staged: 0, bytes: 0, allocations: 0 };
        let blocks = plan.blocks.iter().map(|&bytes| memory.allocate(bytes)).collect::<Result<Vec<_>>>()?;
        for name in &plan.buffers {
            let buffer = match name {
                Buffer::Table => memory.allocate(Table::most_bytes(capacity))?,
                Buffer::Outcome => memory.allocate(outcome_bytes(capacity.picks))?,
                Buffer::Unused => memory.allocate(0)?,
                Buffer::Temporary { .. } => blocks[plan.block_of[name]].clone(),
                Buffer::Weights(weights) => memory.upload(graph, weights)?,
                Buffer::Cells { contents, bytes } => memory.allocate_cells(contents, *bytes)?,
            };
            memory.buffers.insert(name.clone(), buffer);
        }
        device.flush()?;
        Ok(memory)
    }

    pub fn get(&self, name: &Buffer) -> Option<&wgpu::Buffer> {
        self.buffers.get(name)
    }

    /// Makes room for `cells`. If it returns true, buffers have moved and must be bound again.
    pub fn reserve(&mut self, cells: usize) -> Result<bool> {
        if cells <= self.cells {
            return Ok(false);
        }
        self.cells = cells.next_power_of_two().min(self.most_cells);
        for name in self.buffers.keys().cloned().collect::<Vec<_>>() {
            let Buffer::Cells { contents, bytes } = &name else { continue };
            let (new, old) = (self.allocate_cells(contents, *bytes)?, self.buffers[&name].clone());
            let mut encoder = self.device.encoder();
            if !matches!(contents, Contents::Turns(_)) {
                encoder.copy_buffer_to_buffer(&old, 0, &new, 0, old.size());
            }
            // Freeing each one before the next grows keeps the peak at one layer above the new size.
            self.device.wait(self.device.submit(encoder)?)?;
            self.bytes -= old.size();
            old.destroy();
            self.buffers.insert(name, new);
        }
        Ok(true)
    }

    fn allocate(&mut self, bytes: u64) -> Result<wgpu::Buffer> {
        let bytes = bytes.next_multiple_of(16).max(SMALLEST);
        self.bytes += bytes;
        self.allocations += 1;
        self.device.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)
    }

    fn allocate_cells(&mut self, contents: &Contents, bytes: u64) -> Result<wgpu::Buffer> {
        let buffer = self.allocate(self.cells as u64 * bytes)?;
        if let Contents::Turns(bits) = contents {
            // A shader's own sin and cos are accurate only near zero.
            let rope = Rope { frequencies: bits.iter().copied().map(f32::from_bits).collect(), pairing: Pairing::Interleaved };
            let padded = |position| rope.turns(position).chain([[0.0; 2]]).take(bytes as usize / 8);
            self.write(&buffer, 0, bytemuck::cast_slice(&(0..self.cells).flat_map(padded).collect::<Vec<_>>()))?;
        }
        Ok(buffer)
    }

    fn upload(&mut self, graph: &Graph, weights: &Weights) -> Result<wgpu::Buffer> {
        let buffer = self.allocate(weights.bytes(graph))?;
        match weights {
            Weights::Matrix { matrix, channels } => {
                for slice in matrix.split(graph, channels.clone(), SLICE_BYTES) {
                    let (before, mut region_at) = (slice.start - channels.start, 0);
                    for (bytes, pitch) in matrix.pack(graph, slice).iter().zip(matrix.pitches(graph)) {
                        self.write(&buffer, region_at + before * pitch, bytes)?;
                        region_at += channels.len() * pitch;
                    }
                }
            }
            Weights::Bias(matrix) => self.write(&buffer, 0, bytemuck::cast_slice(&matrix.bias(graph)))?,
            Weights::Vectors(vectors) => {
                for (index, &vector) in vectors.iter().enumerate() {
                    let values = graph[vector].to_f32();
                    self.write(&buffer, 4 * index * values.len().next_multiple_of(4), bytemuck::cast_slice(&values))?;
                }
            }
        }
        Ok(buffer)
    }

    /// wgpu keeps a copy of each write until the next submission.
    fn write(&mut self, buffer: &wgpu::Buffer, offset: usize, bytes: &[u8]) -> Result<()> {
        self.device.queue.write_buffer(buffer, offset as u64, bytes);
        self.staged += bytes.len() as u64;
        if self.staged >= 2 * SLICE_BYTES {
            self.staged = 0;
            self.device.flush()?;
        }
        Ok(())
    }
}

/// The step's serial, then a token and a log-probability for each pick.
pub fn outcome_bytes(picks: usize) -> u64 {
    8 * (picks as u64 + 1)
}
