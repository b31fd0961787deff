//! Chooses the device that a graph runs on.

use crate::{
    cpu::{Cpu, CpuLearner},
    gpu::{self, Adapter, Gpu, GpuLearner, Kernels, Tiling, Tuning, Variants},
    graph::{Backend, Graph, Learner, Lesson, Peaks, Settings},
};
use anyhow::{Context, Result};
use std::{convert::Infallible, str::FromStr};

/// Which device to use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub enum DeviceChoice {
    /// The best hardware GPU, else the CPU; never a software adapter.
    #[default]
    Auto,
    /// The best adapter, even a software one.
    Gpu,
    /// The SIMD back end, with no driver involved.
    Cpu,
    /// An index in [`Adapter::list`], or part of an adapter's name.
    Adapter(String),
}

impl FromStr for DeviceChoice {
    type Err = Infallible;

    fn from_str(text: &str) -> Result<Self, Infallible> {
        Ok(match text.trim().to_lowercase().as_str() {
            "auto" | "" => Self::Auto,
            "gpu" => Self::Gpu,
            "cpu" => Self::Cpu,
            other => Self::Adapter(other.to_owned()),
        })
    }
}

/// An open device.
#[derive(Clone)]
pub enum Device {
    /// On wgpu.
    Gpu {
        /// Opened with the features that `variants` need.
        device: gpu::Device,
        /// Those in use. Exact math leaves out the ones that round.
        variants: Variants,
    },
    /// On all cores, with SIMD.
    Cpu {
        /// Why there is no GPU, if one was hoped for.
        fallback: Option<String>,
    },
}

impl Device {
    /// On a GPU that it has not seen before, this first tries the fast kernel variants.
    pub fn open(choice: &DeviceChoice, kernels: &Kernels) -> Result<Self> {
        let adapter = match choice {
            DeviceChoice::Cpu => return Ok(Self::Cpu { fallback: None }),
            DeviceChoice::Auto => {
                let hardware = Adapter::list().into_iter().find(|adapter| !adapter.is_software()).context("no GPU found");
                return match hardware.map(|adapter| Self::gpu(&adapter, kernels)) {
                    // Kernels that were asked for by name are not silently given up.
                    Ok(opened) if opened.is_ok() || *kernels != Kernels::Auto => opened,
                    failed => failed.flatten().or_else(|error| Ok(Self::Cpu { fallback: Some(format!("{error:#}")) })),
                };
            }
            DeviceChoice::Gpu => Adapter::list()
                .into_iter()
                .next()
                .context("no GPU adapter found; install a Vulkan driver, or use --device cpu")?,
            DeviceChoice::Adapter(wanted) => {
                let mut adapters = Adapter::list().into_iter();
                let found = match wanted.parse() {
                    // A model number such as 4090 is a name.
                    Ok(index @ ..100) => adapters.nth(index),
                    _ => adapters.find(|adapter| adapter.name().to_lowercase().contains(&wanted.to_lowercase())),
                };
                found.with_context(|| format!("no device matches `{wanted}`; `shadelm devices` lists them"))?
            }
        };
        Self::gpu(&adapter, kernels)
    }

    fn gpu(adapter: &Adapter, kernels: &Kernels) -> Result<Self> {
        let (variants, tiling) = {
            let mut tuning = Tuning::open(adapter);
            (tuning.choose(kernels)?, tuning.tiling())
        };
        Ok(Self::Gpu { device: gpu::Device::open(adapter, &variants)?.with_tiling(tiling)?, variants })
    }

    /// How a GPU cuts up its work.
    pub fn tiling(&self) -> Option<Tiling> {
        if let Self::Gpu { device, .. } = self { Some(device.tiling()) } else { None }
    }

    /// The same device with another tiling. The CPU has none, and stays as it is.
    pub fn with_tiling(&self, tiling: Tiling) -> Result<Self> {
        let Self::Gpu { device, variants } = self else { return Ok(self.clone()) };
        Ok(Self::Gpu { device: device.with_tiling(tiling)?, variants: variants.clone() })
    }

    /// Measures the hardware's limits, in under a second.
    pub fn peaks(&self) -> Result<Peaks> {
        match self {
            Self::Gpu { device, .. } => device.peaks(),
            Self::Cpu { .. } => Cpu::peaks(),
        }
    }

    /// The graph as a back end that takes steps. [`crate::Engine::from_graph`] makes the steps for you.
    pub fn load(&self, graph: &Graph, settings: &Settings) -> Result<Box<dyn Backend>> {
        Ok(match self {
            Self::Gpu { device, variants } => Box::new(Gpu::new(device, variants, graph, settings)?),
            Self::Cpu { .. } => Box::new(Cpu::new(graph, settings)?),
        })
    }

    /// Loads a graph from [`Graph::differentiate`]. If it would not fit, the error is a [`crate::graph::TooLarge`].
    pub fn learner(&self, graph: &Graph, lesson: &Lesson) -> Result<Box<dyn Learner>> {
        Ok(match self {
            Self::Gpu { device, variants } => Box::new(GpuLearner::new(device, variants, graph, lesson)?),
            Self::Cpu { .. } => Box::new(CpuLearner::new(graph, lesson)?),
        })
    }
}
