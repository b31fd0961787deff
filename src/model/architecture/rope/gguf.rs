//! RoPE's keys and tensors in a GGUF file.

use super::{DEFAULT_THETA, Rotary, Scaling, temperature, yarn_magnitude};
use crate::{
    model::architecture::{GgufReader, GgufWriter},
    tensor::Tensor,
};
use anyhow::{Context, Result, bail, ensure};

const CHANNELS: &str = "rope.dimension_count";
const SLIDING_CHANNELS: &str = "rope.dimension_count_swa";
const THETA: &str = "rope.freq_base";
const SLIDING_THETA: &str = "rope.freq_base_swa";
const TYPE: &str = "rope.scaling.type";
const FACTOR: &str = "rope.scaling.factor";
const ORIGINAL_CONTEXT: &str = "rope.scaling.original_context_length";
/// llama.cpp multiplies the cosines and sines by this, on top of what YaRN does.
const MAGNITUDE: &str = "rope.scaling.attn_factor";
/// The `attention_factor` of transformers, which is YaRN's whole magnitude.
const YARN_MAGNITUDE: &str = "rope.scaling.yarn_attn_factor";
const BETA_SLOW: &str = "rope.scaling.yarn_beta_slow";
const BETA_FAST: &str = "rope.scaling.yarn_beta_fast";
const TRUNCATE: &str = "rope.scaling.yarn_truncate";
const TEMPERATURE: &str = "attention.temperature_scale";

const DIVISORS: &str = "rope_freqs.weight";
const SHORT_DIVISORS: &str = "rope_factors_short.weight";
const LONG_DIVISORS: &str = "rope_factors_long.weight";
/// The divisor of a pair that does not rotate.
const STOPPED: f32 = 1e30;

impl GgufReader<'_> {
    /// For a family that rotates whole heads.
    pub fn rotary(&mut self, head_size: usize) -> Result<Rotary> {
        self.partial_rotary(head_size)?.whole(&self.family.gguf_key(CHANNELS))
    }

    /// For a family that follows `rope.dimension_count`.
    pub fn partial_rotary(&mut self, head_size: usize) -> Result<Rotary> {
        let family = self.family;
        let (keys, key) = (&*self.keys, |name| family.gguf_key(name));
        let plain = Rotary::new(head_size, keys.positive(&key(THETA))?.unwrap_or(DEFAULT_THETA))?
            .on_channels(keys.optional_size(&key(CHANNELS))?.unwrap_or(head_size), &key(CHANNELS))?;
        let nonzero = |name| if keys.is_set(&key(name)) { keys.positive(&key(name)) } else { Ok(None) };
        let original_context =
            || keys.optional_size(&key(ORIGINAL_CONTEXT))?.map_or_else(|| keys.size(&key("context_length")), Ok);
        let mut divisors = |name| self.tensors.remove(name).map(|stored| plain.stored_divisors(&stored, name)).transpose();
        let (per_pair, short, long) = (divisors(DIVISORS)?, divisors(SHORT_DIVISORS)?, divisors(LONG_DIVISORS)?);

        keys.allow(&key(TYPE), &["none", "linear", "yarn", "longrope"])?;
        let factor = nonzero(FACTOR)?.or(nonzero("rope.scale_linear")?).unwrap_or(1.0);
        let mut magnitude = nonzero(MAGNITUDE)?.unwrap_or(1.0);
        let mut scalings = Vec::from_iter(per_pair.map(|divisors| plain.infer_scaling(divisors)));
        let kind = keys.get::<String>(&key(TYPE))?;
        if kind.as_deref() == Some("yarn") {
            let all_dim = nonzero("rope.scaling.yarn_log_multiplier")?.unwrap_or(0.0);
            magnitude =
                nonzero(YARN_MAGNITUDE)?.unwrap_or(magnitude * yarn_magnitude(factor, 1.0) / yarn_magnitude(factor, all_dim));
            scalings.push(Scaling::Yarn {
                factor,
                beta_slow: nonzero(BETA_SLOW)?.unwrap_or(1.0),
                beta_fast: nonzero(BETA_FAST)?.unwrap_or(32.0),
                original_context: original_context()?,
                truncate: keys.get(&key(TRUNCATE))?.unwrap_or(true),
            });
        } else if kind.as_deref() == Some("longrope") || short.is_some() || long.is_some() {
            let (short, long) =
                short.zip(long).with_context(|| format!("LongRoPE needs `{SHORT_DIVISORS}` and `{LONG_DIVISORS}`"))?;
            scalings.push(Scaling::LongRope { short, long, original_context: original_context()? });
        } else {
            keys.allow(&key(MAGNITUDE), &[0.0, 1.0])?;
            // With no type, a factor means linear scaling.
            scalings.extend((kind.as_deref() != Some("none") && factor != 1.0).then_some(Scaling::Linear(factor)));
        }
        ensure!(scalings.len() <= 1, "`{DIVISORS}` comes with another RoPE scaling, which is not supported");
        let (scaling, temperature) =
            (scalings.pop().unwrap_or(Scaling::None), temperature(keys.get(&key(TEMPERATURE))?, original_context)?);
        Rotary { scaling, magnitude, temperature, ..plain }.checked()
    }

    /// The RoPE of sliding layers that have one of their own. It is never scaled.
    pub fn sliding_rotary(&self, head_size: usize, default_theta: f32) -> Result<Rotary> {
        self.keys.allow(&self.family.gguf_key(SLIDING_CHANNELS), &[head_size])?;
        Rotary::new(head_size, self.keys.positive(&self.family.gguf_key(SLIDING_THETA))?.unwrap_or(default_theta))?.checked()
    }
}

impl GgufWriter<'_> {
    pub fn rotary(&mut self, rotary: &Rotary) -> Result<()> {
        self.size(CHANNELS, rotary.rotated);
        self.key(THETA, rotary.theta);
        let mut original = rotary.temperature.map(|temperature| temperature.interval.get() as usize);
        match rotary.scaling {
            Scaling::None => {}
            Scaling::Linear(factor) => {
                self.key(TYPE, "linear");
                self.key(FACTOR, factor);
            }
            Scaling::Yarn { factor, beta_slow, beta_fast, original_context, truncate } => {
                self.key(TYPE, "yarn");
                self.key(FACTOR, factor);
                self.key(BETA_SLOW, beta_slow);
                self.key(BETA_FAST, beta_fast);
                self.key(TRUNCATE, truncate);
                if rotary.magnitude != yarn_magnitude(factor, 1.0) {
                    // llama.cpp follows the first key in every family, and the second has no rounding.
                    self.key(MAGNITUDE, rotary.magnitude / yarn_magnitude(factor, 1.0));
                    self.key(YARN_MAGNITUDE, rotary.magnitude);
                }
                original = Some(original_context);
            }
            Scaling::LongRope { ref short, ref long, original_context } => {
                self.key(TYPE, "longrope");
                self.key(MAGNITUDE, rotary.magnitude);
                self.divisors(LONG_DIVISORS, long)?;
                self.divisors(SHORT_DIVISORS, short)?;
                original = Some(original_context);
            }
            Scaling::Llama3 { .. } | Scaling::Proportional { .. } | Scaling::Divisors(_) => {
                self.divisors(DIVISORS, &rotary.divisors())?
            }
        }
        original.into_iter().for_each(|context| self.size(ORIGINAL_CONTEXT, context));
        rotary.temperature.into_iter().for_each(|temperature| self.key(TEMPERATURE, temperature.beta));
        Ok(())
    }

    pub fn sliding_rotary(&mut self, rotary: &Rotary) -> Result<()> {
        let Some(theta) = rotary.plain_theta() else { bail!("GGUF cannot hold RoPE scaling in sliding layers; name a folder") };
        self.size(SLIDING_CHANNELS, rotary.rotated);
        self.key(SLIDING_THETA, theta);
        Ok(())
    }

    fn divisors(&mut self, name: &str, divisors: &[f32]) -> Result<()> {
        self.writer.tensor(name.into(), &Tensor::from_f32(divisors.len(), divisors)?, true);
        Ok(())
    }
}

impl Rotary {
    fn stored_divisors(&self, stored: &Tensor, name: &str) -> Result<Vec<f32>> {
        let pairs = self.rotated / 2;
        ensure!(
            (stored.rows(), stored.cols()) == (1, pairs),
            "`{name}` is {stored:?}, but RoPE rotates {pairs} pairs of channels"
        );
        self.checked_divisors(stored.to_f32(), name)
    }

    /// What scaling divides each frequency by.
    fn divisors(&self) -> Vec<f32> {
        let pairs = 0..self.rotated / 2;
        match self.scaling {
            Scaling::Divisors(ref divisors) => divisors.clone(),
            Scaling::Proportional { pairs: turning, factor } => {
                pairs.map(|pair| if pair < turning { factor } else { STOPPED }).collect()
            }
            _ => pairs.map(|pair| self.unscaled(pair) / self.scaled(pair)).collect(),
        }
    }

    /// Finds the settings again that give these `divisors`, since a `config.json` can hold only those.
    fn infer_scaling(&self, divisors: Vec<f32>) -> Scaling {
        let (factor, pairs) =
            (divisors.iter().copied().fold(1.0, f32::max), divisors.iter().filter(|&&divisor| divisor < STOPPED).count());
        let proportional = Scaling::Proportional { pairs, factor: if pairs == 0 { 1.0 } else { divisors[0] } };
        let llama3 = (0..24).map(|power| Scaling::Llama3 { factor, low: 1.0, high: 4.0, original_context: 1 << power });
        let fits = |scaling: &Scaling| {
            let found = Self { scaling: scaling.clone(), ..*self }.divisors();
            found.iter().zip(&divisors).all(|(found, stored)| (found / stored - 1.0).abs() < 1e-5)
        };
        let found = (self.rotated == self.head_size).then_some(proportional).into_iter().chain(llama3).find(fits);
        found.unwrap_or(Scaling::Divisors(divisors))
    }
}
