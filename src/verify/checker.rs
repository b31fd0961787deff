//! Runs each probe once on a GPU, remembers how it ended, and finds the kernels that pass.

use super::{Difference, probe::Probe};
use crate::{
    gpu::{Device, DeviceError, Failure, Kernels, Tiling, Tuning, Variants, Verdict},
    graph::Math,
};
use anyhow::{Result, bail};
use std::fmt;
use xxhash_rust::xxh3::xxh3_64;

/// Opens the GPU for some variants. Each check takes a device of its own, since a failure spoils it.
pub(crate) type Open<'a> = &'a dyn Fn(&Variants) -> Result<Device>;

pub(crate) struct Checker<'a> {
    pub tuning: &'a mut Tuning,
    pub open: Open<'a>,
    /// The one that the model will run with.
    pub tiling: Tiling,
}

/// A GPU fails a probe even with the baseline kernels.
#[derive(Debug)]
pub(crate) struct Unusable {
    device: String,
    reason: String,
}

impl Checker<'_> {
    /// As many of `variants` as pass all `probes` together. If the baseline fails, the error is [`Unusable`].
    pub fn passing(&mut self, probes: &[Probe], variants: &Variants) -> Result<Variants> {
        if !variants.is_empty() && self.failure(probes, variants)?.is_none() {
            return Ok(variants.clone());
        }
        self.require(probes, &Variants::new())?;
        let mut passing = Variants::new();
        for &variant in variants {
            let more = passing.iter().copied().chain([variant]).collect();
            if self.failure(probes, &more)?.is_none() {
                passing = more;
            }
        }
        Ok(passing)
    }

    /// Fails unless `variants` pass all `probes`.
    pub fn require(&mut self, probes: &[Probe], variants: &Variants) -> Result<()> {
        let Some(Failure { reason, .. }) = self.failure(probes, variants)? else { return Ok(()) };
        let device = self.tuning.adapter().name();
        if variants.is_empty() {
            // Whatever breaks the baseline broke the variants too, and it may pass: another program may have had the memory.
            self.tuning.forget_failures();
            bail!(Unusable { device, reason });
        }
        bail!(
            "`{}` kernels failed their check on {device}: {reason}; leave out `Options::kernels`",
            Kernels::Only(variants.clone())
        )
    }

    /// Why the first of `probes` to fail did so. An error is no fault of the kernels.
    pub fn failure(&mut self, probes: &[Probe], variants: &Variants) -> Result<Option<Failure>> {
        let (tiles, mut device) = (xxh3_64(format!("{:?}", self.tiling.for_probes()).as_bytes()), None);
        for probe in probes {
            let used = variants.iter().copied().filter(|variant| probe.math == Math::Fast || !variant.rounds()).collect();
            let name = format!("{probe} with {} kernels and tiling {tiles:x}", Kernels::Only(used));
            let failure = match self.tuning.check(&name) {
                Some(remembered) => remembered,
                None => {
                    let run = || {
                        let opened = device.take().map_or_else(|| (self.open)(variants), Ok)?;
                        probe.run(device.insert(opened.with_tiling(self.tiling)?), variants)?.agreement()
                    };
                    let failure = match self.tuning.guard(&name, run) {
                        Ok(result) => result.err().map(blame).transpose()?,
                        Err(death) => Some(death),
                    };
                    let failure = failure.map(|found| Failure { reason: format!("in {probe}, {}", found.reason), ..found });
                    self.tuning.set_check(name, failure.clone());
                    failure
                }
            };
            if failure.is_some() {
                return Ok(failure);
            }
        }
        Ok(None)
    }
}

/// The kernels' failure behind `error`, or the error again if they are not its cause.
pub(crate) fn blame(error: anyhow::Error) -> Result<Failure> {
    let verdict = match () {
        () if error.is::<Difference>() => Verdict::Wrong,
        () if error.is::<DeviceError>() => Verdict::Crashed,
        () => return Err(error),
    };
    Ok(Failure { verdict, reason: format!("{error:#}") })
}

impl fmt::Display for Unusable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { device, reason } = self;
        write!(f, "{device} failed its check against the CPU: {reason}; update its driver, or use `Options::device = cpu`")
    }
}

impl std::error::Error for Unusable {}
