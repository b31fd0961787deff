//! The buffers themselves: allocates a plan, uploads the weights and grows the cache.

use super::{
    Device,
    buffer::{ALIGNMENT, Buffer, Contents, Weights, vector_bytes},
    error::OutOfMemory,
    plan::BufferPlan,
};
use crate::graph::{Graph, Pairing, PerPool, Pool, Rope};
use anyhow::{Context, Result};
use std::collections::HashMap;
use wgpu::BufferUsages;

/// Weights travel in slices of this size, so that the host never holds a second copy of the model.
const SLICE_BYTES: u64 = 8 << 20;
/// The cache starts at this size and doubles, so that a long context costs nothing until it is used.
const FIRST_SLOTS: usize = 1024;
const FIRST_STATES: usize = 2;

/// What a plan leaves open.
#[derive(Clone, Copy)]
pub struct Sizes {
    /// Bytes in the largest table.
    pub table: u64,
    pub outcome: u64,
    /// The most that each pool may grow to.
    pub slots: PerPool<usize>,
}

pub struct Memory {
    device: Device,
    buffers: HashMap<Buffer, wgpu::Buffer>,
    slots: PerPool<usize>,
    max_slots: PerPool<usize>,
    /// Bytes written since the last flush.
    staged: u64,
    pub bytes: u64,
    pub allocations: u64,
}

impl Memory {
    pub fn new(device: &Device, graph: &Graph, plan: &BufferPlan, sizes: Sizes) -> Result<Self> {
        let max_slots = sizes.slots;
        let slots = PerPool::from_fn(|pool| max_slots[pool].min(if pool == Pool::States { FIRST_STATES } else { FIRST_SLOTS }));
        let mut memory =
            Self { device: device.clone(), buffers: HashMap::new(), slots, max_slots, staged: 0, bytes: 0, allocations: 0 };
        let blocks = plan.blocks.iter().map(|&bytes| memory.allocate(bytes)).collect::<Result<Vec<_>>>()?;
        for name in &plan.buffers {
            let buffer = match name {
                Buffer::Table => memory.allocate(sizes.table)?,
                Buffer::Outcome => memory.allocate(sizes.outcome)?,
                Buffer::Unused => memory.allocate(0)?,
                Buffer::Temporary { .. } => blocks[plan.block_of[name]].clone(),
                Buffer::Lasting { bytes, .. } => memory.allocate(*bytes)?,
                Buffer::View { .. } => continue,
                Buffer::Weights(weights) => device.share(graph, weights, || memory.upload(graph, weights))?,
                Buffer::KvSlots { contents, bytes } => memory.allocate_slots(contents, slots[contents.pool()], *bytes)?,
            };
            memory.buffers.insert(name.clone(), buffer);
        }
        memory.flush()?;
        Ok(memory)
    }

    /// `None` if no launch binds it.
    pub fn binding(&self, name: &Buffer) -> Option<wgpu::BufferBinding<'_>> {
        let whole = self.buffers.get(name.whole())?.as_entire_buffer_binding();
        let Buffer::View { bytes, .. } = name else { return Some(whole) };
        Some(wgpu::BufferBinding { offset: bytes.start, size: wgpu::BufferSize::new(bytes.end - bytes.start), ..whole })
    }

    /// `rows` rows of `cols` floats, which lie `pitch` apart in the buffer.
    pub fn read(&self, name: &Buffer, rows: usize, cols: usize, pitch: usize) -> Result<Option<Vec<f32>>> {
        let Some(wgpu::BufferBinding { buffer, offset, .. }) = self.binding(name) else { return Ok(None) };
        let (mut values, slice) = (Vec::with_capacity(rows * cols), rows_in_slice(pitch));
        for first in (0..rows).step_by(slice) {
            let bytes = 4 * pitch * slice.min(rows - first);
            let padded: Vec<f32> = self.device.download(buffer, offset + (4 * pitch * first) as u64, bytes as u64)?;
            padded.chunks(pitch).for_each(|row| values.extend(&row[..cols]));
        }
        Ok(Some(values))
    }

    /// The reverse of [`Self::read`]. The padding becomes zero.
    pub fn write_rows(&mut self, name: &Buffer, values: &[f32], cols: usize, pitch: usize) -> Result<()> {
        let binding = self.binding(name).context("no such buffer")?;
        let (buffer, mut offset) = (binding.buffer.clone(), binding.offset as usize);
        for slice in values.chunks(rows_in_slice(pitch) * cols) {
            let mut padded = vec![0.0; slice.len() / cols * pitch];
            padded.chunks_mut(pitch).zip(slice.chunks(cols)).for_each(|(padded, row)| padded[..cols].copy_from_slice(row));
            self.write(&buffer, offset, bytemuck::cast_slice(&padded))?;
            offset += 4 * padded.len();
        }
        Ok(())
    }

    /// The slots that a pool has room for now.
    pub fn slots(&self, pool: Pool) -> usize {
        self.slots[pool]
    }

    /// Makes room for `slots`, and for up to twice as many if the device has it.
    ///
    /// After an [`OutOfMemory`] the pool still has its contents. Buffers move even then, and must be bound again.
    pub fn grow(&mut self, pool: Pool, slots: usize) -> Result<()> {
        let mut spare = slots.next_power_of_two().min(self.max_slots[pool]).saturating_sub(slots);
        loop {
            match self.resize(pool, slots + spare) {
                Err(error) if error.is::<OutOfMemory>() && spare > 0 => spare = spare / 2 / pool.slots() * pool.slots(),
                result => return result,
            }
        }
    }

    /// Runs the writes that are still queued.
    pub fn flush(&mut self) -> Result<()> {
        if std::mem::take(&mut self.staged) == 0 { Ok(()) } else { self.device.flush(self.device.encoder()) }
    }

    fn resize(&mut self, pool: Pool, slots: usize) -> Result<()> {
        let buffers = self.buffers.clone();
        let short = Vec::from_iter(buffers.iter().filter_map(|(name, old)| match name {
            Buffer::KvSlots { contents, bytes } if contents.pool() == pool && old.size() < slots as u64 * bytes => {
                Some((name, contents, *bytes, old))
            }
            _ => None,
        }));
        // Taking all the memory once first means that a refusal leaves no layer holding more than it can use.
        let growth = short.iter().map(|&(_, _, bytes, old)| slots as u64 * bytes - old.size());
        let peak = growth.chain(short.iter().map(|(.., old)| old.size()).max());
        drop(peak.map(|bytes| self.device.buffer(bytes, BufferUsages::STORAGE)).collect::<Result<Vec<_>>>()?);

        for (name, contents, bytes, old) in short {
            let held = self.bytes;
            let new = self.copy_slots(old, contents, slots, bytes).inspect_err(|_| self.bytes = held)?;
            // Freeing each one before the next grows keeps the peak at one layer above the new size.
            self.bytes -= old.size();
            old.destroy();
            self.buffers.insert(name.clone(), new);
        }
        self.slots[pool] = self.slots[pool].max(slots);
        Ok(())
    }

    fn copy_slots(&mut self, old: &wgpu::Buffer, contents: &Contents, slots: usize, bytes: u64) -> Result<wgpu::Buffer> {
        let (new, mut encoder) = (self.allocate_slots(contents, slots, bytes)?, self.device.encoder());
        if !matches!(contents, Contents::RopeTable(_)) {
            encoder.copy_buffer_to_buffer(old, 0, &new, 0, old.size());
        }
        self.staged = 0;
        self.device.flush(encoder).map(|()| new)
    }

    fn allocate(&mut self, bytes: u64) -> Result<wgpu::Buffer> {
        let bytes = bytes.next_multiple_of(16).max(ALIGNMENT);
        let buffer = self.device.buffer(bytes, BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
        self.bytes += bytes;
        self.allocations += 1;
        Ok(buffer)
    }

    fn allocate_slots(&mut self, contents: &Contents, slots: usize, bytes: u64) -> Result<wgpu::Buffer> {
        let buffer = self.allocate(slots as u64 * bytes)?;
        if let Contents::RopeTable(bits) = contents {
            // A shader's own sin and cos are accurate only near zero.
            let rope = Rope { frequencies: bits.iter().copied().map(f32::from_bits).collect(), pairing: Pairing::Interleaved };
            self.write(
                &buffer,
                0,
                bytemuck::cast_slice(&(0..slots).flat_map(|position| rope.cos_sin(position)).collect::<Vec<_>>()),
            )?;
        }
        Ok(buffer)
    }

    fn upload(&mut self, graph: &Graph, weights: &Weights) -> Result<wgpu::Buffer> {
        let buffer = self.allocate(weights.bytes(graph))?;
        match weights {
            Weights::Matrix { matrix, channels } => {
                for slice in matrix.split(graph, channels.clone(), SLICE_BYTES) {
                    let (before, mut region_at) = (slice.start - channels.start, 0);
                    for (bytes, pitch) in matrix.pack(graph, slice).iter().zip(matrix.pitches(graph, channels)) {
                        self.write(&buffer, region_at + before * pitch, bytes)?;
                        region_at += channels.len() * pitch;
                    }
                }
            }
            Weights::Bias(matrix) => self.write(&buffer, 0, bytemuck::cast_slice(&matrix.bias(graph)))?,
            Weights::Vectors(vectors) => {
                let mut offset = 0;
                for &vector in vectors {
                    self.write(&buffer, offset, bytemuck::cast_slice(&graph[vector].to_f32()))?;
                    offset += vector_bytes(graph, vector) as usize;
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
            self.flush()?;
        }
        Ok(())
    }
}

fn rows_in_slice(pitch: usize) -> usize {
    (SLICE_BYTES as usize / (4 * pitch)).max(1)
}
