//! The settings of rotary positions, and their spelling in `config.json`.

use crate::format::json::{Json, real};
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};
use std::f32::consts::TAU;

/// Far above any model's. It keeps a damaged header from asking for huge tables of frequencies.
const MAX_HEAD_SIZE: usize = 4096;

#[derive(Clone, Debug, PartialEq)]
pub struct Rotary {
    /// Channels in a head, which are rotated in pairs.
    head_size: usize,
    /// Pair i of a head rotates by `theta^(-2i / head_size)` radians a position, before scaling.
    pub theta: f32,
    scaling: Scaling,
}

/// How RoPE is stretched to a longer context than the model was first trained on.
#[derive(Clone, Debug, PartialEq)]
enum Scaling {
    /// Every pair keeps its frequency.
    None,
    /// Slows by `factor` the pairs that turn fewer than `low` times in `original_context` positions, keeps those that
    /// turn more than `high` times, and blends the rest.
    Llama3 { factor: f32, low: f32, high: f32, original_context: usize },
    /// Divides each pair's frequency, as GGUF's `rope_freqs` does.
    Divisors(Vec<f32>),
}

impl Rotary {
    /// RoPE with no scaling.
    pub fn new(head_size: usize, theta: f32) -> Result<Self> {
        ensure!(head_size.is_multiple_of(2), "RoPE rotates pairs of channels, but a head has {head_size}");
        ensure!(head_size <= MAX_HEAD_SIZE, "a head of {head_size} channels is larger than the limit of {MAX_HEAD_SIZE}");
        Ok(Self { head_size, theta, scaling: Scaling::None })
    }

    pub fn head_size(&self) -> usize {
        self.head_size
    }

    /// Radians a position for each pair, after scaling.
    pub fn frequencies(&self) -> impl Iterator<Item = f32> {
        (0..self.head_size / 2).map(|pair| self.scaling.apply(pair, self.unscaled(pair)))
    }

    fn unscaled(&self, pair: usize) -> f32 {
        1.0 / self.theta.powf((2 * pair) as f32 / self.head_size as f32)
    }

    /// θ, if there is no scaling.
    pub fn plain_theta(&self) -> Option<f32> {
        (self.scaling == Scaling::None).then_some(self.theta)
    }

    /// Older files have `rope_theta` beside `rope_scaling`; newer ones have everything in `rope_parameters`.
    pub fn from_json(json: &Json, head_size: usize) -> Result<Self> {
        let json = json.clone().with(json.get("rope_parameters")?).with(json.get("rope_scaling")?);
        json.allow("partial_rotary_factor", &[1.0])?;
        let scaling = match json.get::<String>("rope_type")?.or(json.get("type")?).as_deref() {
            None | Some("default") => Scaling::None,
            Some("llama3") => {
                let real = |key| json.positive(key)?.with_context(|| format!("llama3 RoPE scaling needs `{key}`"));
                let (factor, low, high) = (real("factor")?, real("low_freq_factor")?, real("high_freq_factor")?);
                ensure!(low < high, "`low_freq_factor` must be below `high_freq_factor`");
                Scaling::Llama3 { factor, low, high, original_context: json.size("original_max_position_embeddings")? }
            }
            Some(other) => bail!("the RoPE type `{other}` is not supported; shadelm has `default` and `llama3`"),
        };
        Ok(Self { scaling, ..Self::new(head_size, json.positive("rope_theta")?.unwrap_or(10_000.0))? })
    }

    /// The value of `rope_scaling`. Every version of `transformers` reads that older spelling.
    pub fn scaling_json(&self) -> Result<Value> {
        Ok(match self.scaling {
            Scaling::None => Value::Null,
            Scaling::Llama3 { factor, low, high, original_context } => json!({
                "rope_type": "llama3",
                "factor": real(factor),
                "low_freq_factor": real(low),
                "high_freq_factor": real(high),
                "original_max_position_embeddings": original_context,
            }),
            Scaling::Divisors(_) => bail!("a config.json cannot hold this model's `rope_freqs`, which are not Llama 3's"),
        })
    }

    /// What scaling divides each frequency by, which is how GGUF stores it.
    pub(super) fn divisors(&self) -> Vec<f32> {
        match &self.scaling {
            Scaling::Divisors(divisors) => divisors.clone(),
            _ => self.frequencies().enumerate().map(|(pair, scaled)| self.unscaled(pair) / scaled).collect(),
        }
    }

    /// Finds Llama 3's settings again where they explain the `divisors`, since a `config.json` can hold only those.
    pub(super) fn with_divisors(self, divisors: Vec<f32>) -> Self {
        let factor = divisors.iter().copied().fold(1.0, f32::max);
        let scalings = (0..24).map(|power| Scaling::Llama3 { factor, low: 1.0, high: 4.0, original_context: 1 << power });
        let explains =
            |rotary: &Self| rotary.divisors().iter().zip(&divisors).all(|(found, stored)| (found / stored - 1.0).abs() < 1e-5);
        let found = scalings.map(|scaling| Self { scaling, ..self }).find(explains);
        found.unwrap_or(Self { scaling: Scaling::Divisors(divisors), ..self })
    }
}

impl Scaling {
    fn apply(&self, pair: usize, frequency: f32) -> f32 {
        match *self {
            Self::None => frequency,
            Self::Divisors(ref divisors) => frequency / divisors[pair],
            Self::Llama3 { factor, low, high, original_context } => {
                let kept = ((original_context as f32 * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            }
        }
    }
}
