//! An open GPU: its buffers, its queue, and its failures as errors.

use super::{Adapter, Tiling, Variant, Variants, pipeline::Pipelines};
use anyhow::{Context, Result, anyhow, bail, ensure};
use bytesize::ByteSize;
use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};
use wgpu::{BufferUsages, Features, wgt::PollType};

/// The workgroup memory that the kernels are laid out for.
const WORKGROUP_BYTES: u32 = 32 << 10;
/// Drivers reset a GPU within seconds, so one that is silent for this long will not answer.
const PATIENCE: Duration = Duration::from_secs(120);

/// Cloning shares the device and its compiled pipelines.
#[derive(Clone)]
pub struct Device {
    pub(super) adapter: Arc<Adapter>,
    pub(super) raw: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) pipelines: Arc<Pipelines>,
    tiling: Tiling,
    failure: Arc<OnceLock<String>>,
}

/// A submission's place in the queue.
pub(super) type Ticket = u64;

/// Bytes on their way to the host.
pub(super) struct Download {
    staging: wgpu::Buffer,
    ticket: Ticket,
}

impl Device {
    /// Opens it with the features that `variants` need and no others, so that the baseline proves it needs none.
    #[expect(unsafe_code)]
    pub fn open(adapter: &Adapter, variants: &Variants) -> Result<Self> {
        let name = adapter.name();
        let limits = adapter.raw.limits();
        ensure!(limits.max_compute_workgroup_storage_size >= WORKGROUP_BYTES, "{name} has less than 32 KiB of workgroup memory");
        let mut features = adapter.raw.features() & Features::TIMESTAMP_QUERY;
        for variant in variants {
            ensure!(adapter.variants().contains(variant), "{name} lacks the features for `{}` kernels", variant.name());
            features |= match variant {
                Variant::Subgroup => Features::SUBGROUP,
                Variant::Coop | Variant::CoopAttention => {
                    Features::SUBGROUP | Features::SHADER_F16 | Features::EXPERIMENTAL_COOPERATIVE_MATRIX
                }
                Variant::Dot4 | Variant::Dot4Tiled => Features::empty(),
            };
        }
        let descriptor = wgpu::DeviceDescriptor {
            required_features: features,
            required_limits: limits,
            // SAFETY: this admits cooperative matrices, whose kernels are checked on each device before they are used.
            experimental_features: unsafe { wgpu::ExperimentalFeatures::enabled() },
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let (raw, queue) =
            pollster::block_on(adapter.raw.request_device(&descriptor)).with_context(|| format!("cannot open {name}"))?;

        let failure = Arc::new(OnceLock::new());
        let (on_loss, on_error) = (failure.clone(), failure.clone());
        raw.set_device_lost_callback(move |reason, message| {
            drop(on_loss.set(format!("the device was lost ({reason:?}) {message}")))
        });
        raw.on_uncaptured_error(Arc::new(move |error| drop(on_error.set(error.to_string()))));
        Ok(Self {
            adapter: Arc::new(adapter.clone()),
            raw,
            queue,
            pipelines: Arc::default(),
            tiling: Tiling::for_adapter(adapter),
            failure,
        })
    }

    /// What it was opened from.
    pub fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// How the graphs that it loads cut up their work.
    pub fn tiling(&self) -> Tiling {
        self.tiling
    }

    /// The same device, cutting the work of whatever it loads next in another way.
    pub(crate) fn with_tiling(&self, tiling: Tiling) -> Result<Self> {
        Ok(Self { tiling: tiling.check()?, ..self.clone() })
    }

    /// Fails if anything has gone wrong on the device so far. The first cause is the one reported.
    pub(super) fn check(&self) -> Result<()> {
        match self.failure.get() {
            Some(cause) => bail!("{} failed: {}", self.adapter.name(), cause.trim()),
            None => Ok(()),
        }
    }

    pub(super) fn buffer(&self, bytes: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let scope = self.raw.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
        let buffer = self.raw.create_buffer(&wgpu::BufferDescriptor { label: None, size: bytes, usage, mapped_at_creation });
        ensure!(
            pollster::block_on(scope.pop()).is_none(),
            "{} has no room for {} more; --weights q8 or a smaller --context needs less",
            self.adapter.name(),
            ByteSize(bytes),
        );
        self.check().map(|()| buffer)
    }

    pub(super) fn encoder(&self) -> wgpu::CommandEncoder {
        self.raw.create_command_encoder(&Default::default())
    }

    /// This and `wait` go through wgpu's core, where a lost device is an error. `wgpu::Device::poll` panics.
    pub(super) fn submit(&self, encoder: wgpu::CommandEncoder) -> Result<Ticket> {
        let commands = encoder.finish().as_core().zip(self.queue.as_core());
        let ticket = commands.and_then(|(commands, queue)| queue.submit(&[commands]));
        self.check()?;
        ticket.ok_or_else(|| anyhow!("{} was lost: it takes no more work", self.adapter.name()))
    }

    /// Waits for a submission, and completes the mappings that waited for it.
    pub(super) fn wait(&self, ticket: Ticket) -> Result<()> {
        let timeout = (!self.adapter.is_software()).then_some(PATIENCE);
        let polled =
            self.raw.as_core().context("not a native device")?.poll(PollType::Wait { submission_index: Some(ticket), timeout });
        self.check()?;
        polled.map(drop).with_context(|| format!("{} was lost", self.adapter.name()))
    }

    /// Runs the queued writes, and frees their staging memory.
    pub(super) fn flush(&self) -> Result<()> {
        self.wait(self.submit(self.encoder())?)
    }

    /// Some bytes of a buffer, once all work so far is done.
    pub(super) fn download<T: bytemuck::Pod>(&self, buffer: &wgpu::Buffer, offset: u64, bytes: u64) -> Result<Vec<T>> {
        if bytes == 0 {
            return Ok(Vec::new());
        }
        self.finish_download(self.start_download(buffer, offset, bytes)?, bytemuck::pod_collect_to_vec)
    }

    /// Copies some bytes of a buffer aside, behind all work so far. Later work does not delay them.
    pub(super) fn start_download(&self, buffer: &wgpu::Buffer, offset: u64, bytes: u64) -> Result<Download> {
        let staging = self.buffer(bytes, BufferUsages::MAP_READ | BufferUsages::COPY_DST)?;
        let mut encoder = self.encoder();
        encoder.copy_buffer_to_buffer(buffer, offset, &staging, 0, bytes);
        let ticket = self.submit(encoder)?;
        staging.map_async(wgpu::MapMode::Read, .., drop);
        Ok(Download { staging, ticket })
    }

    pub(super) fn finish_download<T>(&self, Download { staging, ticket }: Download, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.wait(ticket)?;
        Ok(read(&staging.get_mapped_range(..)?))
    }
}
