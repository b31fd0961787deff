//! Finds the kernel variants and the tiling that suit a GPU, one setting at a time.

mod cases;

pub use cases::{Cases, Lap};

use crate::gpu::{Device, Knob, Tiling, Variant, Variants, Workload};
use anyhow::{Context, Result};

/// A change must gain this much, or noise would decide.
const MARGIN: f64 = 1.02;

/// A value for every setting.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Setup {
    /// Those that are on.
    pub variants: Variants,
    /// A value for each knob.
    pub tiling: Tiling,
}

/// One thing that a sweep varies.
pub enum Setting {
    /// 0 is off, and 1 is on.
    Variant(Variant),
    /// It takes each value of a fixed list.
    Knob(Knob),
}

impl Setting {
    /// Variants come first, since they decide which tiles pay.
    pub fn all(variants: &Variants) -> impl Iterator<Item = Self> {
        variants.iter().copied().map(Self::Variant).chain(Tiling::KNOBS.map(Self::Knob))
    }

    /// As `tune --only` spells it.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Variant(variant) => variant.name(),
            Self::Knob(knob) => knob.name,
        }
    }

    fn workloads(&self) -> &'static [Workload] {
        match self {
            Self::Variant(variant) => variant.workloads(),
            Self::Knob(knob) => knob.workloads,
        }
    }

    /// `setup` with each of this setting's values.
    fn choices(&self, setup: &Setup) -> Vec<(usize, Setup)> {
        let with = |&value: &usize| {
            let mut setup = setup.clone();
            match self {
                Self::Variant(variant) if value == 0 => drop(setup.variants.remove(variant)),
                Self::Variant(variant) => drop(setup.variants.insert(*variant)),
                Self::Knob(knob) => *(knob.field)(&mut setup.tiling) = value,
            }
            (value, setup)
        };
        (if let Self::Knob(knob) = self { knob.values } else { &[0, 1] }).iter().map(with).collect()
    }
}

/// How one value of a setting did.
pub struct Attempt {
    /// The knob's value, or 0 or 1 for a variant.
    pub value: usize,
    /// An error if it failed, or disagreed with the CPU.
    pub laps: Result<Vec<Lap>>,
    /// For each lap, over that of the value that the setting had.
    pub speedups: Vec<f64>,
    /// Whether the sweep goes on with it. One attempt of each setting wins.
    pub won: bool,
}

impl Attempt {
    /// The geometric mean.
    pub fn speedup(&self) -> Option<f64> {
        (!self.speedups.is_empty()).then(|| self.speedups.iter().product::<f64>().powf(1.0 / self.speedups.len() as f64))
    }
}

/// The best setup so far, and the means to try others.
pub struct Sweep<'a> {
    /// The start, changed by each winner so far.
    pub best: Setup,
    cases: &'a Cases,
    open: &'a dyn Fn() -> Result<Device>,
    device: Option<Device>,
}

impl<'a> Sweep<'a> {
    /// `open` gives a device with the features of every variant that will be tried.
    pub fn new(start: Setup, cases: &'a Cases, open: &'a dyn Fn() -> Result<Device>) -> Self {
        Self { best: start, cases, open, device: None }
    }

    /// Tries every value of `setting`, and keeps the fastest that is right. The first attempt is the value that it had.
    /// There are none if no case depends on it.
    pub fn vary(&mut self, setting: &Setting) -> Result<Vec<Attempt>> {
        let mut choices = setting.choices(&self.best);
        choices.sort_by_key(|(_, setup)| *setup != self.best);
        let before =
            self.time(&choices[0].1, setting).context("the device's present kernels fail; `shadelm verify` says where")?;
        if before.is_empty() {
            return Ok(Vec::new());
        }
        let mut attempts = Vec::new();
        for (index, (value, setup)) in choices.iter().enumerate() {
            let laps = if index == 0 { Ok(before.clone()) } else { self.time(setup, setting) };
            let speedups = before.iter().zip(laps.iter().flatten()).map(|(before, lap)| before.seconds / lap.seconds).collect();
            attempts.push(Attempt { value: *value, laps, speedups, won: false });
        }
        let gains = attempts.iter().enumerate().filter_map(|(index, attempt)| Some((index, attempt.speedup()?)));
        let winner = gains.filter(|&(_, gain)| gain >= MARGIN).max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(index, _)| index);
        attempts[winner].won = true;
        self.best = choices.swap_remove(winner).1;
        Ok(attempts)
    }

    fn time(&mut self, setup: &Setup, setting: &Setting) -> Result<Vec<Lap>> {
        // A device keeps its compiled kernels, but a failure may have spoiled it.
        let device = self.device.take().map_or_else(self.open, Ok)?.with_tiling(setup.tiling)?;
        let laps = self.cases.time(&device, &setup.variants, setting.workloads())?;
        self.device = Some(device);
        Ok(laps)
    }
}
