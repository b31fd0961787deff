//! The host's two buffers for a step in flight: its table on the way out, and its outcome on the way back.

use super::{Device, breadcrumbs::Breadcrumbs, device::Ticket, memory::Sizes};
use anyhow::Result;
use wgpu::{BufferUsages, MapMode};

/// Reused from step to step, since `Queue::write_buffer` would allocate.
pub struct Flight {
    upload: wgpu::Buffer,
    download: wgpu::Buffer,
    ticket: Ticket,
    serial: u32,
    /// The count of breadcrumbs that must follow the outcome, if the step has left any.
    breadcrumbs: Option<u32>,
    outcome_bytes: u64,
}

impl Flight {
    pub fn new(device: &Device, sizes: Sizes) -> Result<Self> {
        Ok(Self {
            upload: device.buffer(sizes.table.next_multiple_of(8), BufferUsages::MAP_WRITE | BufferUsages::COPY_SRC)?,
            download: device.buffer(sizes.outcome + 4, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?,
            ticket: 0,
            serial: 0,
            breadcrumbs: None,
            outcome_bytes: 0,
        })
    }

    /// The step's first command: copies `table` into `target`.
    pub fn begin(&mut self, encoder: &mut wgpu::CommandEncoder, table: &[u32], target: &wgpu::Buffer) -> Result<()> {
        let bytes: &[u8] = bytemuck::cast_slice(table);
        self.upload.get_mapped_range_mut(..bytes.len() as u64)?.copy_from_slice(bytes);
        self.upload.unmap();
        encoder.copy_buffer_to_buffer(&self.upload, 0, target, 0, bytes.len() as u64);
        self.serial = table[0];
        Ok(())
    }

    /// Submits the step's last commands. Both buffers map again by themselves once those have run.
    pub fn launch(
        &mut self,
        device: &Device,
        mut encoder: wgpu::CommandEncoder,
        outcome: &wgpu::Buffer,
        bytes: u64,
        breadcrumbs: Option<&Breadcrumbs>,
    ) -> Result<()> {
        encoder.copy_buffer_to_buffer(outcome, 0, &self.download, 0, bytes);
        if let Some(breadcrumbs) = breadcrumbs {
            encoder.copy_buffer_to_buffer(&breadcrumbs.counter, 0, &self.download, bytes, 4);
        }
        self.breadcrumbs = breadcrumbs.map(|breadcrumbs| breadcrumbs.expected);
        (self.ticket, self.outcome_bytes) = (device.submit(encoder)?, bytes);
        self.upload.map_async(MapMode::Write, .., drop);
        self.download.map_async(MapMode::Read, .., drop);
        Ok(())
    }

    pub fn land<T>(&mut self, device: &Device, read: impl FnOnce(&[u32]) -> T) -> Result<T> {
        device.wait(self.ticket)?;
        let view = self.download.get_mapped_range(..self.outcome_bytes + 4)?;
        let result = match *bytemuck::cast_slice::<_, u32>(&view) {
            [serial, ref outcome @ .., count] if serial == self.serial && self.breadcrumbs.is_none_or(|left| left == count) => {
                read(outcome)
            }
            _ => return Err(device.fail("a step did not run to its end")),
        };
        drop(view);
        self.download.unmap();
        Ok(result)
    }
}
