//! Finds the kernel variants and the tiling that suit a GPU, one setting at a time.

mod cases;
mod trial;

pub use cases::{Cases, Lap};
pub use trial::first_use;
#[cfg(test)]
pub(crate) use trial::first_use_with;

use crate::gpu::{Device, Knob, Tiling, Variant, Variants, Workload};
use anyhow::{Context, Result};

/// A change must gain this much on the cases whose kernels it changes, or noise would decide.
const MIN_GAIN: f64 = 1.02;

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
        geometric_mean(&self.speedups)
    }

    /// The same over the cases whose kernels it changes. The others are not timed again, so they have exactly 1.
    fn gain(&self) -> Option<f64> {
        geometric_mean(&Vec::from_iter(self.speedups.iter().copied().filter(|&speedup| speedup != 1.0)))
    }
}

fn geometric_mean(values: &[f64]) -> Option<f64> {
    (!values.is_empty()).then(|| values.iter().product::<f64>().powf(1.0 / values.len() as f64))
}

/// The index of the fastest attempt that gains enough, or else of the first.
fn winner(attempts: &[Attempt], min_gain: f64) -> usize {
    let gaining = attempts.iter().enumerate().filter(|(_, attempt)| attempt.gain() >= Some(min_gain));
    let speedups = gaining.filter_map(|(index, attempt)| Some((index, attempt.speedup()?)));
    speedups.max_by(|a, b| a.1.total_cmp(&b.1)).map_or(0, |(index, _)| index)
}

/// The best setup so far, and the means to try others.
pub struct Sweep<'a> {
    /// The start, changed by each winner so far.
    pub best: Setup,
    cases: &'a Cases,
    open: &'a dyn Fn(&Variants) -> Result<Device>,
    /// The open device, and the variants that it was opened for.
    device: Option<(Device, Variants)>,
    timed: cases::Timed,
    min_gain: f64,
}

impl<'a> Sweep<'a> {
    /// `open` gives a device with the features of the variants that it is given.
    pub fn new(start: Setup, cases: &'a Cases, open: &'a dyn Fn(&Variants) -> Result<Device>) -> Self {
        Self { best: start, cases, open, device: None, timed: Default::default(), min_gain: MIN_GAIN }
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
        // A variant can lose on some shapes and win on others, so it is judged with only those that suit it.
        if let Setting::Variant(variant) = setting
            && let (Some(knob), (1, on)) = (variant.crossover(), &mut choices[1])
        {
            std::mem::swap(&mut self.best, on);
            // If it fails here, it fails again below, where that is reported.
            let _ = self.vary(&Setting::Knob(knob));
            std::mem::swap(&mut self.best, on);
        }
        let mut attempts = Vec::new();
        for (value, setup) in &choices {
            let laps = self.time(setup, setting);
            let speedups = before.iter().zip(laps.iter().flatten()).map(|(before, lap)| before.seconds / lap.seconds).collect();
            attempts.push(Attempt { value: *value, laps, speedups, won: false });
        }
        let winner = winner(&attempts, self.min_gain);
        attempts[winner].won = true;
        self.best = choices.swap_remove(winner).1;
        Ok(attempts)
    }

    fn time(&mut self, setup: &Setup, setting: &Setting) -> Result<Vec<Lap>> {
        // A device keeps its compiled kernels, but a failure may have spoiled it.
        let (device, variants) = match self.device.take().filter(|(_, variants)| variants.is_superset(&setup.variants)) {
            Some(open) => open,
            None => ((self.open)(&setup.variants)?, setup.variants.clone()),
        };
        let laps = self.cases.time(&device.with_tiling(setup.tiling)?, &setup.variants, setting.workloads(), &mut self.timed)?;
        self.device = Some((device, variants));
        Ok(laps)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_crossover_goes_where_each_class_of_shape_gets_its_faster_kernel() {
        let attempts = |speedups: &[[f64; 4]]| {
            Vec::from_iter(speedups.iter().map(|each| Attempt {
                value: 0,
                laps: Ok(Vec::new()),
                speedups: each.into(),
                won: false,
            }))
        };
        // Each value gives one more class of matrix to a kernel that suits only the two largest.
        let ladder = [[1.0; 4], [1.0, 1.0, 1.0, 1.09], [1.0, 1.0, 1.06, 1.09], [1.0, 0.93, 1.06, 1.09], [0.9, 0.93, 1.06, 1.09]];
        assert_eq!(winner(&attempts(&ladder), 1.05), 2);
        assert_eq!(winner(&attempts(&ladder[..2]), 1.05), 1, "the classes that it leaves alone do not dilute a gain");
        assert_eq!(winner(&attempts(&ladder), 1.1), 0);
    }
}
