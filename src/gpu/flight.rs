//! The host's two buffers for a step in flight: its table on the way out, and its choices on the way back.

use super::{
    Device,
    device::Ticket,
    memory::outcome_bytes,
    table::{NO_TOKEN, Table},
};
use crate::graph::{Capacity, Choice};
use anyhow::{Result, ensure};
use wgpu::{BufferUsages, MapMode};

/// Reused from step to step, since `Queue::write_buffer` would allocate.
pub struct Flight {
    upload: wgpu::Buffer,
    download: wgpu::Buffer,
    ticket: Ticket,
    serial: u32,
    picks: usize,
}

impl Flight {
    pub fn new(device: &Device, capacity: Capacity) -> Result<Self> {
        Ok(Self {
            upload: device
                .buffer(Table::most_bytes(capacity).next_multiple_of(8), BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?,
            download: device.buffer(outcome_bytes(capacity.picks), BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
            ticket: 0,
            serial: 0,
            picks: 0,
        })
    }

    /// The step's first command: copies `table` into `target`.
    pub fn begin(&mut self, encoder: &mut wgpu::CommandEncoder, table: &Table, target: &wgpu::Buffer) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(&table.words);
        self.upload.get_mapped_range_mut(..bytes.len() as u64)?.copy_from_slice(bytes);
        self.upload.unmap();
        encoder.copy_buffer_to_buffer(&self.upload, 0, target, 0, bytes.len() as u64);
        self.serial = table.serial;
        Ok(())
    }

    /// Submits the step's last commands. Both buffers map again by themselves once those have run.
    pub fn launch(
        &mut self,
        device: &Device,
        mut encoder: wgpu::CommandEncoder,
        outcome: &wgpu::Buffer,
        picks: usize,
    ) -> Result<()> {
        encoder.copy_buffer_to_buffer(outcome, 0, &self.download, 0, outcome_bytes(picks));
        (self.ticket, self.picks) = (device.submit(encoder)?, picks);
        self.upload.map_async(MapMode::Write, .., drop);
        self.download.map_async(MapMode::Read, .., drop);
        Ok(())
    }

    pub fn land(&mut self, device: &Device, choices: &mut Vec<Choice>) -> Result<()> {
        device.wait(self.ticket)?;
        {
            let view = self.download.get_mapped_range(..)?;
            let words: &[u32] = bytemuck::cast_slice(&view);
            ensure!(words[0] == self.serial, "{} was lost: a step did not run to its end", device.adapter.name());
            choices.clear();
            choices.extend(words[1..].as_chunks().0[..self.picks].iter().map(|&[token, logprob]| match token {
                NO_TOKEN => Choice { token: 0, logprob: f32::NAN },
                token => Choice { token, logprob: f32::from_bits(logprob) },
            }));
        }
        self.download.unmap();
        Ok(())
    }
}
