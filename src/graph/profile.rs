//! Profiles: the time and the cost of each kernel, and the device's peak rates to compare them with.

use anyhow::Result;
use std::time::{Duration, Instant};

/// One span of a profile.
#[derive(Clone, Debug)]
pub struct Timing {
    /// The kernel, or what the host was doing.
    pub name: String,
    /// Whether the host or the device spent the time.
    pub lane: Lane,
    /// The start, on the host's clock for both lanes.
    pub start: Instant,
    /// Wall time.
    pub duration: Duration,
    /// The kernel's bytes and operations, to compare with the device's peak rates.
    pub cost: Cost,
}

/// The least work that a kernel has to do. Zero means that it is not counted.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    /// Each operand read once, and each result written once.
    pub bytes: u64,
    /// Two for each multiplication in a matrix product or in attention.
    pub flops: u64,
}

/// A device's measured peak rates.
#[derive(Clone, Copy, Debug, serde::Serialize)]
pub struct Peaks {
    /// Memory bandwidth, from reading far more than the device's caches hold.
    pub gb_s: f64,
    /// Multiplying and adding f32 in registers.
    pub tflop_s: f64,
    /// Multiplying f16 matrices, if the device has matrix units.
    pub matrix_tflop_s: Option<f64>,
}

impl Peaks {
    /// Returns the best of four rates, in rounds a second. `run` gets enough rounds to dwarf the cost of starting.
    pub(crate) fn rate(mut run: impl FnMut(usize) -> Result<()>) -> Result<f64> {
        let (mut rounds, mut rates) = (1, Vec::new());
        run(rounds)?;
        while rates.len() < 4 {
            let start = Instant::now();
            run(rounds)?;
            match start.elapsed() {
                time if time < Duration::from_millis(20) => rounds *= 2,
                time => rates.push(rounds as f64 / time.as_secs_f64()),
            }
        }
        Ok(rates.into_iter().fold(0.0, f64::max))
    }
}

/// A row of a trace.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Lane {
    /// Recording and waiting.
    Host,
    /// The kernels themselves, on either back end.
    Device,
}
