//! The GPU back end, on wgpu.
//!
//! A graph is fused into tasks (`fuse`), each task gets launches assembled from `shaders/` (`kernels`), their buffers
//! are planned (`plan`) and filled (`memory`), and every step replays them (`runner`). `executor` does that for generation, and
//! `train` for training.

mod adapter;
mod arenas;
mod breadcrumbs;
mod budget;
mod buffer;
mod device;
mod error;
mod executor;
mod fingerprint;
mod flight;
mod fuse;
mod kernels;
mod low_rank;
mod matrix;
mod memory;
mod peaks;
mod pipeline;
mod plan;
mod profile;
mod program;
mod repack;
mod runner;
mod shader;
mod shared_weights;
mod table;
#[cfg(test)]
pub(crate) mod tests;
mod tiling;
mod train;
mod train_table;
mod tune;
mod unroll;
mod variant;

pub(crate) use adapter::Adapter;
pub(crate) use device::Device;
pub(crate) use error::DeviceError;
pub(crate) use executor::Gpu;
pub(crate) use tiling::Knob;
pub use tiling::Tiling;
pub(crate) use train::GpuLearner;
pub(crate) use tune::{Failure, Tuning, Verdict};
pub(crate) use variant::Workload;
pub use variant::{Kernels, Variant, Variants};
