//! Chooses the device that a graph runs on.

use crate::{
    cpu::{Cpu, CpuLearner},
    gpu::{self, Adapter, Gpu, GpuLearner, Kernels, Tiling, Tuning, Variants},
    graph::{Backend, CacheType, Graph, Learner, Limits, Math, Peaks, Settings, TrainSettings},
    sweep::first_use,
    verify::{Checker, Open, Probe, Unusable},
};
use anyhow::{Context, Result};
use std::{convert::Infallible, str::FromStr};

/// Which device to use.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// The best hardware GPU, else the CPU; never a software adapter.
    #[default]
    Auto,
    /// The best adapter, even a software one.
    Gpu,
    /// The SIMD back end, with no driver involved.
    Cpu,
    /// An index in the list that `shadelm devices` prints, or part of an adapter's name.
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
#[non_exhaustive]
#[allow(clippy::large_enum_variant, reason = "a program has one or two")]
pub enum Device {
    /// On wgpu.
    Gpu {
        /// Opened with the features that `variants` need.
        device: gpu::Device,
        /// Those in use. Exact math leaves out the ones that round.
        variants: Variants,
        /// What was asked for. With `Auto`, a model that the GPU gets wrong runs on the CPU.
        choice: DeviceChoice,
        /// Likewise. With `Auto`, a variant that gets a model wrong is left out for that model.
        kernels: Kernels,
    },
    /// On all cores, with SIMD.
    Cpu {
        /// Why there is no GPU, if one was hoped for.
        fallback: Option<String>,
    },
}

impl Device {
    /// On a GPU that it has not seen before, this first checks and times the kernel variants.
    pub fn open(choice: &DeviceChoice, kernels: &Kernels) -> Result<Self> {
        let adapter = match choice {
            DeviceChoice::Cpu => return Ok(Self::Cpu { fallback: None }),
            DeviceChoice::Auto => {
                let hardware = Adapter::list().into_iter().find(|adapter| !adapter.is_software()).context("no GPU found");
                return match hardware.map(|adapter| Self::gpu(&adapter, choice, kernels)) {
                    // Kernels that were asked for by name are not silently given up.
                    Ok(opened) if opened.is_ok() || *kernels != Kernels::Auto => opened,
                    failed => failed.flatten().or_else(|error| Ok(Self::Cpu { fallback: Some(format!("{error:#}")) })),
                };
            }
            DeviceChoice::Gpu => Adapter::list()
                .into_iter()
                .next()
                .context("no GPU adapter found; install a Vulkan driver, or use `Options::device = cpu`")?,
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
        Self::gpu(&adapter, choice, kernels)
    }

    fn gpu(adapter: &Adapter, choice: &DeviceChoice, kernels: &Kernels) -> Result<Self> {
        let (device, variants) = open_gpu(adapter, kernels)?;
        Ok(Self::Gpu { device, variants, choice: choice.clone(), kernels: kernels.clone() })
    }

    /// The device that gets `graph` right: this one, this one with fewer variants, or the CPU.
    pub(crate) fn checked(&self, graph: &Graph, math: Math, cache: Option<CacheType>) -> Result<Self> {
        let Self::Gpu { device, .. } = self else { return Ok(self.clone()) };
        let adapter = device.adapter();
        self.checked_with(&Probe::all_for(graph, math, cache), &mut Tuning::open(adapter), &|variants| {
            gpu::Device::open(adapter, variants)
        })
    }

    pub(crate) fn checked_with(&self, probes: &[Probe], tuning: &mut Tuning, open: Open) -> Result<Self> {
        let mut checked = self.clone();
        let Self::Gpu { device, variants, choice, kernels } = &mut checked else { return Ok(checked) };
        let mut checker = Checker { tuning, open, tiling: device.tiling() };
        if *kernels != Kernels::Auto {
            return checker.require(probes, variants).map(|()| checked);
        }
        match checker.passing(probes, variants) {
            Err(error) if error.is::<Unusable>() && *choice == DeviceChoice::Auto => {
                return Ok(Self::Cpu { fallback: Some(error.to_string()) });
            }
            passing => *variants = passing?,
        }
        Ok(checked)
    }

    /// A GPU's kernel variants.
    pub fn variants(&self) -> Option<&Variants> {
        if let Self::Gpu { variants, .. } = self { Some(variants) } else { None }
    }

    /// The same device with other variants. It fails if the GPU lacks one or gets it wrong. The CPU stays as it is.
    pub fn with_variants(&self, variants: &Variants) -> Result<Self> {
        let mut changed = self.clone();
        if let Self::Gpu { device, variants: used, .. } = &mut changed {
            let (opened, variants) = open_gpu(device.adapter(), &Kernels::Only(variants.clone()))?;
            (*device, *used) = (opened.with_tiling(device.tiling())?, variants);
        }
        Ok(changed)
    }

    /// How a GPU cuts up its work.
    pub fn tiling(&self) -> Option<Tiling> {
        if let Self::Gpu { device, .. } = self { Some(device.tiling()) } else { None }
    }

    /// The same device with another tiling. The CPU has none, and stays as it is.
    pub fn with_tiling(&self, tiling: Tiling) -> Result<Self> {
        let mut changed = self.clone();
        if let Self::Gpu { device, .. } = &mut changed {
            *device = device.with_tiling(tiling)?;
        }
        Ok(changed)
    }

    /// Measures the hardware's limits, in under a second.
    pub(crate) fn peaks(&self) -> Result<Peaks> {
        match self {
            Self::Gpu { device, .. } => device.peaks(),
            Self::Cpu { .. } => Cpu::peaks(),
        }
    }

    /// The graph as a back end that takes steps. [`crate::Engine::from_graph`] makes the steps for you.
    ///
    /// A GPU is first compared with the CPU on each weight type and kind of head that it has not run before.
    pub fn load(&self, graph: &Graph, settings: &Settings) -> Result<Box<dyn Backend>> {
        Limits::check_load(graph, settings)?;
        Ok(match self.checked(graph, settings.math, settings.cache)? {
            Self::Gpu { device, variants, .. } => Box::new(Gpu::new(&device, &variants, graph, settings)?),
            Self::Cpu { .. } => Box::new(Cpu::new(graph, settings)?),
        })
    }

    /// Loads a graph from [`Graph::differentiate`]. If it would not fit, the error is a `TooLarge`.
    pub(crate) fn learner(&self, graph: &Graph, train_settings: &TrainSettings) -> Result<Box<dyn Learner>> {
        Ok(match self.checked(graph, train_settings.math, None)? {
            Self::Gpu { device, variants, .. } => Box::new(GpuLearner::new(&device, &variants, graph, train_settings)?),
            Self::Cpu { .. } => Box::new(CpuLearner::new(graph, train_settings)?),
        })
    }
}

fn open_gpu(adapter: &Adapter, kernels: &Kernels) -> Result<(gpu::Device, Variants)> {
    let mut tuning = Tuning::open(adapter);
    // The baseline needs no verdicts, so it is a way past a driver that the trial brings down.
    if *kernels != Kernels::Only(Variants::new()) {
        first_use(&mut tuning)?;
    }
    let (variants, tiling) = (tuning.choose(kernels)?, tuning.tiling());
    drop(tuning);
    let device = gpu::Device::open(adapter, &variants)?.with_tiling(tiling)?;
    Ok((device, variants))
}
