//! RoPE's settings in `config.json`.
//!
//! Older files have `rope_theta` beside `rope_scaling`. Newer ones have everything in `rope_parameters`, which may hold an
//! object for each kind of layer.

use super::{DEFAULT_THETA, Rotary, Scaling, temperature, yarn_magnitude};
use crate::format::json::{Json, real};
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

const PARTIAL: &str = "partial_rotary_factor";
const ORIGINAL_CONTEXT: &str = "original_max_position_embeddings";
const TEMPERATURE: &str = "llama_4_scaling_beta";

impl Rotary {
    /// For a family that rotates whole heads.
    pub fn from_json(json: &Json, head_size: usize) -> Result<Self> {
        Self::partial_from_json(json, head_size)?.whole(PARTIAL)
    }

    /// For a family that follows `partial_rotary_factor`.
    pub fn partial_from_json(json: &Json, head_size: usize) -> Result<Self> {
        let parameters: Option<Json> = json.get("rope_parameters")?;
        if let Some((kind, _)) = parameters.iter().flat_map(|json| &json.0).find(|(_, value)| value.is_object()) {
            bail!("`rope_parameters` has settings for `{kind}` layers, but this family has one RoPE for all layers");
        }
        Self::read(json, Json::default().with(parameters).with(json.get("rope_scaling")?), head_size)
    }

    /// The RoPE of the layers of one `kind`, such as `sliding_attention`, if `rope_parameters` has an object for it.
    pub fn of_kind(json: &Json, kind: &str, head_size: usize) -> Result<Option<Self>> {
        let Some(parameters) = json.get::<Json>("rope_parameters")?.unwrap_or_default().get::<Json>(kind)? else {
            return Ok(None);
        };
        let scaling = json.get("rope_scaling")?.filter(|_| kind == "full_attention");
        let rotary = Self::read(json, parameters.with(scaling), head_size).and_then(|rotary| rotary.whole(PARTIAL));
        rotary.map(Some).with_context(|| format!("the RoPE of `{kind}` layers"))
    }

    fn read(config: &Json, parameters: Json, head_size: usize) -> Result<Self> {
        let json = config.clone().with(Some(parameters));
        let kind = json.get::<String>("rope_type")?.or(json.get("type")?).unwrap_or("default".into());
        let required = |key| json.positive(key)?.with_context(|| format!("{kind} RoPE scaling needs `{key}`"));
        // As in transformers, the key at the top level comes first, and the model's context last.
        let context = || json.size("max_position_embeddings");
        let original_context =
            || config.optional_size(ORIGINAL_CONTEXT)?.or(json.optional_size(ORIGINAL_CONTEXT)?).map_or_else(context, Ok);
        let stretch = || json.positive("factor")?.map_or_else(|| anyhow::Ok(context()? as f32 / original_context()? as f32), Ok);
        let nonzero = |key| if json.is_set(key) { json.positive(key) } else { Ok(None) };

        let share = json.get::<f64>(PARTIAL)?.unwrap_or(1.0);
        ensure!((0.0..=1.0).contains(&share), "`{PARTIAL}` is {share}, but must be from 0 to 1");
        let channels = (share * head_size as f64) as usize;
        let plain = Self::new(head_size, json.positive("rope_theta")?.unwrap_or(DEFAULT_THETA))?
            .on_channels(if kind == "proportional" { head_size } else { channels }, PARTIAL)?;

        let mut magnitude = None;
        let scaling = match kind.as_str() {
            "default" => Scaling::None,
            "linear" => Scaling::Linear(required("factor")?),
            "proportional" => Scaling::Proportional { pairs: channels / 2, factor: json.positive("factor")?.unwrap_or(1.0) },
            "llama3" => {
                let (factor, low, high) = (required("factor")?, required("low_freq_factor")?, required("high_freq_factor")?);
                ensure!(low < high, "`low_freq_factor` must be below `high_freq_factor`");
                Scaling::Llama3 { factor, low, high, original_context: original_context()? }
            }
            "yarn" => {
                let factor = stretch()?;
                let (mscale, all_dim) = nonzero("mscale")?.zip(nonzero("mscale_all_dim")?).unwrap_or((1.0, 0.0));
                magnitude = Some(yarn_magnitude(factor, mscale) / yarn_magnitude(factor, all_dim));
                Scaling::Yarn {
                    factor,
                    beta_slow: nonzero("beta_slow")?.unwrap_or(1.0),
                    beta_fast: nonzero("beta_fast")?.unwrap_or(32.0),
                    original_context: original_context()?,
                    truncate: json.get("truncate")?.unwrap_or(true),
                }
            }
            // The first Phi-3 checkpoints call it `su`.
            "longrope" | "su" => {
                json.refuse(&["short_mscale", "long_mscale"])?;
                let divisors = |key| plain.checked_divisors(json.require(key)?, key);
                let original_context = original_context()?;
                magnitude = Some((1.0 + stretch()?.max(1.0).log(original_context as f32)).sqrt());
                Scaling::LongRope { short: divisors("short_factor")?, long: divisors("long_factor")?, original_context }
            }
            other => bail!(
                "the RoPE type `{other}` is not supported; shadelm has `default`, `linear`, `llama3`, `yarn`, `longrope` and \
                 `proportional`"
            ),
        };
        let magnitude = match magnitude {
            Some(default) => json.positive("attention_factor")?.unwrap_or(default),
            None => 1.0,
        };
        Self { scaling, magnitude, temperature: temperature(json.get(TEMPERATURE)?, original_context)?, ..plain }.checked()
    }

    /// The keys at the top level, in the older spelling, which every version of transformers reads.
    pub fn to_json(&self) -> Result<Json> {
        let original_context = match self.scaling {
            Scaling::LongRope { original_context, .. } => Some(original_context),
            _ => None,
        };
        let keys = json!({
            "rope_theta": real(self.theta),
            "rope_scaling": self.scaling_json()?,
            PARTIAL: (self.rotated < self.head_size).then(|| self.share(self.rotated)),
            ORIGINAL_CONTEXT: original_context,
        });
        Ok(Json::default().with(Some(keys.into())))
    }

    /// The value of `rope_parameters`, or of one kind of layer in it.
    pub fn parameters(&self) -> Result<Value> {
        let mut keys = Json::from(json!({"rope_type": "default"})).with(Some(self.to_json()?));
        let scaling = keys.0.remove("rope_scaling").map(Json::from);
        Ok(keys.with(scaling).0.into())
    }

    /// The value of `rope_scaling`.
    pub fn scaling_json(&self) -> Result<Value> {
        let reals = |values: &[f32]| Vec::from_iter(values.iter().copied().map(real));
        let mut keys = match self.scaling {
            Scaling::None if self.temperature.is_none() => return Ok(Value::Null),
            Scaling::None => json!({"rope_type": "default"}),
            Scaling::Linear(factor) => json!({"rope_type": "linear", "factor": real(factor)}),
            // `transformers` applies a `factor` here, but warns that it does not know the key.
            Scaling::Proportional { pairs, factor: 1.0 } => json!({"rope_type": "proportional", PARTIAL: self.share(2 * pairs)}),
            Scaling::Proportional { pairs, factor } => {
                json!({"rope_type": "proportional", PARTIAL: self.share(2 * pairs), "factor": real(factor)})
            }
            Scaling::Llama3 { factor, low, high, original_context } => json!({
                "rope_type": "llama3",
                "factor": real(factor),
                "low_freq_factor": real(low),
                "high_freq_factor": real(high),
                ORIGINAL_CONTEXT: original_context,
            }),
            Scaling::Yarn { factor, beta_slow, beta_fast, original_context, truncate } => json!({
                "rope_type": "yarn",
                "factor": real(factor),
                "beta_slow": real(beta_slow),
                "beta_fast": real(beta_fast),
                "truncate": truncate,
                "attention_factor": real(self.magnitude),
                ORIGINAL_CONTEXT: original_context,
            }),
            Scaling::LongRope { ref short, ref long, original_context } => json!({
                "rope_type": "longrope",
                "short_factor": reals(short),
                "long_factor": reals(long),
                "attention_factor": real(self.magnitude),
                ORIGINAL_CONTEXT: original_context,
            }),
            Scaling::Divisors(_) => bail!("a config.json cannot hold this model's `rope_freqs`, which fit no RoPE type"),
        };
        if let Some(temperature) = self.temperature {
            (keys[TEMPERATURE], keys[ORIGINAL_CONTEXT]) = (real(temperature.beta).into(), temperature.interval.get().into());
        }
        Ok(keys)
    }

    /// The `partial_rotary_factor` that gives these `channels`. Readers round the product down.
    fn share(&self, channels: usize) -> f64 {
        let (channels, size) = (channels as f64, self.head_size as f64);
        let share = channels / size;
        if share * size < channels { share.next_up() } else { share }
    }
}
