//! The settings of rotary positions, and the frequencies that follow from them.

mod gguf;
mod json;
#[cfg(test)]
mod tests;

use crate::graph::{Pairing, RopeSpec, Temperature};
use anyhow::{Result, ensure};
use std::f32::consts::TAU;

/// Far above any model's. It keeps a damaged header from asking for huge tables of frequencies.
const MAX_HEAD_SIZE: usize = 4096;
const DEFAULT_THETA: f32 = 10_000.0;

#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    head_size: usize,
    /// The channels at the start of a head that are rotated, in pairs.
    rotated: usize,
    /// Pair i rotates by `theta^(-2i / rotated)` radians a position, before scaling.
    pub theta: f32,
    scaling: Scaling,
    /// The factor of the cosines and sines. Only YaRN and LongRoPE have one other than 1.
    magnitude: f32,
    /// It scales only the queries.
    temperature: Option<Temperature>,
}

/// How RoPE is stretched to a longer context than the model was first trained on.
#[derive(Clone, Debug, PartialEq)]
enum Scaling {
    /// Every pair keeps its frequency.
    None,
    /// Slows every pair by this factor.
    Linear(f32),
    /// Slows by `factor` the pairs that turn fewer than `low` times in `original_context` positions, keeps those that
    /// turn more than `high` times, and blends the rest.
    Llama3 { factor: f32, low: f32, high: f32, original_context: usize },
    /// As Llama 3, between `beta_slow` and `beta_fast` turns, but the blend is linear in the pair's index.
    /// With `truncate`, it starts and ends at whole indices.
    Yarn { factor: f32, beta_slow: f32, beta_fast: f32, original_context: usize, truncate: bool },
    /// Divides each pair's frequency by `short` in a context of up to `original_context` tokens, and otherwise by `long`.
    LongRope { short: Vec<f32>, long: Vec<f32>, original_context: usize },
    /// Slows the first `pairs` by `factor`, and stops the rest.
    Proportional { pairs: usize, factor: f32 },
    /// Divides each pair's frequency, as GGUF's `rope_freqs` does.
    Divisors(Vec<f32>),
}

impl Rotary {
    /// RoPE on whole heads, with no scaling.
    pub fn new(head_size: usize, theta: f32) -> Result<Self> {
        ensure!(head_size.is_multiple_of(2), "RoPE rotates pairs of channels, but a head has {head_size}");
        ensure!(head_size <= MAX_HEAD_SIZE, "a head of {head_size} channels is larger than the limit of {MAX_HEAD_SIZE}");
        Ok(Self { head_size, rotated: head_size, theta, scaling: Scaling::None, magnitude: 1.0, temperature: None })
    }

    pub fn head_size(&self) -> usize {
        self.head_size
    }

    /// θ, if it is the only setting.
    pub fn plain_theta(&self) -> Option<f32> {
        Self::new(self.head_size, self.theta).is_ok_and(|plain| plain == *self).then_some(self.theta)
    }

    /// Radians a position for each pair, after scaling. LongRoPE gives those for long contexts.
    pub fn frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.rotated / 2).map(|pair| self.scaled(pair))
    }

    /// The op for the queries. The keys' has no temperature.
    pub(super) fn for_queries(&self, pairing: Pairing) -> RopeSpec {
        let Self { head_size, magnitude, temperature, .. } = *self;
        let short = match &self.scaling {
            Scaling::LongRope { short, original_context, .. } => {
                Some((*original_context, short.iter().enumerate().map(|(pair, divisor)| self.unscaled(pair) / divisor).collect()))
            }
            _ => None,
        };
        RopeSpec { frequencies: self.frequencies().collect(), pairing, head_size, magnitude, short, temperature }
    }

    fn unscaled(&self, pair: usize) -> f32 {
        1.0 / self.theta.powf((2 * pair) as f32 / self.rotated as f32)
    }

    fn scaled(&self, pair: usize) -> f32 {
        let frequency = self.unscaled(pair);
        let blend = |kept: f32, factor: f32| frequency * (kept + (1.0 - kept) / factor);
        match self.scaling {
            Scaling::None => frequency,
            Scaling::Linear(factor) => frequency / factor,
            Scaling::Proportional { pairs, factor } if pair < pairs => frequency / factor,
            Scaling::Proportional { .. } => 0.0,
            Scaling::Divisors(ref divisors) | Scaling::LongRope { long: ref divisors, .. } => frequency / divisors[pair],
            Scaling::Llama3 { factor, low, high, original_context } => {
                blend(((original_context as f32 * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0), factor)
            }
            Scaling::Yarn { factor, beta_slow, beta_fast, original_context, truncate } => {
                let [low, high] = [beta_fast, beta_slow].map(|turns| {
                    let wavelength = original_context as f64 / f64::from(turns);
                    self.rotated as f64 / 2.0 * (wavelength / std::f64::consts::TAU).log(self.theta.into())
                });
                let (low, high) = if truncate { (low.floor(), high.ceil()) } else { (low, high) };
                let (low, high) = (low.max(0.0), high.min(self.rotated as f64 - 1.0));
                let span = if low == high { 1e-3 } else { high - low };
                blend(1.0 - ((pair as f64 - low) / span).clamp(0.0, 1.0) as f32, factor)
            }
        }
    }

    /// Rotates only the first channels of a head. The setting `key` gave their number.
    fn on_channels(self, rotated: usize, key: &str) -> Result<Self> {
        let size = self.head_size;
        ensure!(
            rotated.is_multiple_of(2) && (2..=size).contains(&rotated),
            "`{key}` makes RoPE rotate {rotated} of a head's {size} channels, but it needs an even number from 2 to {size}"
        );
        Ok(Self { rotated, ..self })
    }

    /// Fails unless whole heads are rotated. Most families' own code ignores the setting `key`, or breaks on it.
    fn whole(self, key: &str) -> Result<Self> {
        let (rotated, size) = (self.rotated, self.head_size);
        ensure!(
            rotated == size,
            "`{key}` makes RoPE rotate {rotated} of a head's {size} channels, which this family does not support"
        );
        Ok(self)
    }

    /// Fails unless the list `key` has a divisor for each pair.
    fn checked_divisors(&self, divisors: Vec<f32>, key: &str) -> Result<Vec<f32>> {
        let (found, pairs) = (divisors.len(), self.rotated / 2);
        ensure!(found == pairs, "`{key}` has {found} values, but RoPE rotates {pairs} pairs of channels");
        ensure!(divisors.iter().all(|divisor| divisor.is_normal() && *divisor > 0.0), "`{key}` must be finite and above 0");
        Ok(divisors)
    }

    /// Fails on settings that are each in range, and together overflow or divide by zero.
    fn checked(self) -> Result<Self> {
        let beta = self.temperature.map_or(0.0, |temperature| temperature.beta);
        let finite = self.frequencies().chain([self.magnitude, beta]).all(f32::is_finite);
        ensure!(finite, "RoPE's settings give a frequency or a factor that is not finite");
        Ok(self)
    }
}

/// What YaRN multiplies the cosines and sines by. `mscale` is 1 unless a model states it.
fn yarn_magnitude(factor: f32, mscale: f32) -> f32 {
    1.0 + 0.1 * mscale * factor.max(1.0).ln()
}

fn temperature(beta: Option<f32>, interval: impl FnOnce() -> Result<usize>) -> Result<Option<Temperature>> {
    let Some(beta) = beta.filter(|&beta| beta != 0.0) else { return Ok(None) };
    Ok(Some(Temperature { beta, interval: u32::try_from(interval()?)?.try_into()? }))
}
