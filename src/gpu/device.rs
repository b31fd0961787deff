//! An open GPU: its buffers, its queue, and its failures as errors.

use super::{
    Adapter, Tiling, Variant, Variants,
    error::{DeviceError, OutOfMemory},
    pipeline::{Pipeline, Pipelines},
    shader::Shader,
};
use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use std::{
    collections::HashSet,
    sync::{Arc, OnceLock},
    time::Duration,
};
use wgpu::{BufferUsages, Features, wgt::PollType};

/// The workgroup memory that the kernels are laid out for.
const WORKGROUP_BYTES: u32 = 32 << 10;
/// Drivers reset a GPU within seconds, so one that is silent for this long will not answer.
const TIMEOUT: Duration = Duration::from_secs(120);
/// wgpu does not report a Metal command buffer that fails. These bytes go through a queued write and then follow every
/// batch of copies to the host, so they arrive only if both kinds of work ran.
const SENTINEL: [u8; 4] = *b"done";

/// Cloning shares the device and its compiled pipelines.
#[derive(Clone)]
pub struct Device {
    pub(super) adapter: Arc<Adapter>,
    pub(super) raw: wgpu::Device,
    pub(super) queue: wgpu::Queue,
    pub(super) pipelines: Arc<Pipelines>,
    pub(super) shared_weights: Option<Arc<super::shared_weights::SharedWeights>>,
    tiling: Tiling,
    failure: Arc<OnceLock<String>>,
    #[cfg(test)]
    pub(super) faults: Arc<std::sync::Mutex<Faults>>,
}

/// A submission's place in the queue.
pub(super) type Ticket = u64;

/// Bytes on their way to the host.
pub(super) struct Download {
    staging: wgpu::Buffer,
    ticket: Ticket,
}

/// What a test makes go wrong.
#[cfg(test)]
#[derive(Default)]
pub(super) struct Faults {
    /// After this many submissions, one is silently not run.
    pub skip_after: Option<usize>,
    pub largest_buffer: Option<u64>,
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
        let (raw, queue) = pollster::block_on(adapter.raw.request_device(&descriptor))
            .map_err(|error| DeviceError(format!("cannot open {name}: {error}")))?;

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
            shared_weights: None,
            tiling: Tiling::for_adapter(adapter),
            failure,
            #[cfg(test)]
            faults: Arc::default(),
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

    /// The same device with [`Tiling::for_probes`].
    pub(crate) fn for_probes(&self) -> Self {
        Self { tiling: self.tiling.for_probes(), ..self.clone() }
    }

    /// Fails if anything has gone wrong on the device so far. The first cause is the one reported.
    pub(super) fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |cause| Err(self.fail(cause)))
    }

    /// Marks the device as failed, for a cause that wgpu has not reported.
    pub(super) fn fail(&self, cause: &str) -> anyhow::Error {
        let first = self.failure.get_or_init(|| cause.to_owned());
        DeviceError(format!("{} failed: {}", self.adapter.name(), first.trim())).into()
    }

    /// The error is [`OutOfMemory`] if the device has no room.
    pub(super) fn buffer(&self, bytes: u64, usage: BufferUsages) -> Result<wgpu::Buffer> {
        let scope = self.raw.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let mapped_at_creation = usage.contains(BufferUsages::MAP_WRITE);
        let buffer = self.raw.create_buffer(&wgpu::BufferDescriptor { label: None, size: bytes, usage, mapped_at_creation });
        let refused = pollster::block_on(scope.pop()).is_some();
        #[cfg(test)]
        let refused = refused || self.faults.lock().unwrap().largest_buffer.is_some_and(|largest| bytes > largest);
        ensure!(!refused, OutOfMemory { device: self.adapter.name(), bytes });
        self.check().map(|()| buffer)
    }

    pub(super) fn encoder(&self) -> wgpu::CommandEncoder {
        self.raw.create_command_encoder(&Default::default())
    }

    /// This and `wait` go through wgpu's core, where a lost device is an error. `wgpu::Device::poll` panics.
    pub(super) fn submit(&self, encoder: wgpu::CommandEncoder) -> Result<Ticket> {
        #[cfg(test)]
        let encoder = {
            let skip_after = &mut self.faults.lock().unwrap().skip_after;
            let skipped = std::mem::replace(skip_after, skip_after.and_then(|left| left.checked_sub(1))) == Some(0);
            if skipped { self.encoder() } else { encoder }
        };
        let commands = encoder.finish().as_core().zip(self.queue.as_core());
        let ticket = commands.and_then(|(commands, queue)| queue.submit(&[commands]));
        self.check()?;
        ticket.ok_or_else(|| self.fail("the device was lost"))
    }

    /// Waits for a submission, and completes the mappings that waited for it.
    pub(super) fn wait(&self, ticket: Ticket) -> Result<()> {
        let timeout = (!self.adapter.is_software()).then_some(TIMEOUT);
        let polled =
            self.raw.as_core().context("not a native device")?.poll(PollType::Wait { submission_index: Some(ticket), timeout });
        self.check()?;
        polled.map(drop).map_err(|error| self.fail(&format!("the device was lost: {error}")))
    }

    /// Runs the queued writes and then `copies`, and waits for them. That frees the writes' staging memory.
    pub(super) fn flush(&self, copies: wgpu::CommandEncoder) -> Result<()> {
        self.finish_download(self.submit_copies(copies, self.staging(0)?)?, |_| ())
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
        let (staging, mut encoder) = (self.staging(bytes)?, self.encoder());
        encoder.copy_buffer_to_buffer(buffer, offset, &staging, 0, bytes);
        self.submit_copies(encoder, staging)
    }

    pub(super) fn finish_download<T>(&self, Download { staging, ticket }: Download, read: impl FnOnce(&[u8]) -> T) -> Result<T> {
        self.wait(ticket)?;
        let view = staging.get_mapped_range(..)?;
        view.strip_suffix(&SENTINEL).map(read).ok_or_else(|| self.fail("a copy did not run to its end"))
    }

    fn staging(&self, bytes: u64) -> Result<wgpu::Buffer> {
        self.buffer(bytes + SENTINEL.len() as u64, BufferUsages::MAP_READ | BufferUsages::COPY_DST)
    }

    fn submit_copies(&self, mut encoder: wgpu::CommandEncoder, staging: wgpu::Buffer) -> Result<Download> {
        let sentinel = self.buffer(SENTINEL.len() as u64, BufferUsages::COPY_SRC | BufferUsages::COPY_DST)?;
        self.queue.write_buffer(&sentinel, 0, &SENTINEL);
        encoder.copy_buffer_to_buffer(&sentinel, 0, &staging, staging.size() - sentinel.size(), sentinel.size());
        let ticket = self.submit(encoder)?;
        staging.map_async(wgpu::MapMode::Read, .., drop);
        Ok(Download { staging, ticket })
    }

    /// Compiles the shaders that are new, on all cores.
    pub(super) fn precompile<'a>(&self, shaders: impl Iterator<Item = &'a Shader>) -> Result<()> {
        shaders.collect::<HashSet<_>>().into_par_iter().try_for_each(|shader| self.pipeline(shader).map(drop))
    }

    pub(super) fn pipeline(&self, shader: &Shader) -> Result<Arc<Pipeline>> {
        self.pipelines.get(&self.raw, shader, || self.check())
    }
}
