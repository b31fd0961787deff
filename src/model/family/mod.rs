//! One file a family, and the list that finds a file's family.

pub(super) mod gpt2;
pub(super) mod llama;
mod mistral;
pub(super) mod openelm;
mod qwen2;
mod qwen3;
mod smollm3;

use super::architecture::{Architecture, Config, Family, GgufReader, Sizes};
use crate::format::json::Json;
use anyhow::{Context, Result, bail};
use std::collections::BTreeSet;

const FAMILIES: &[Entry] = &[
    Entry::of::<gpt2::Gpt2>(),
    Entry::of::<llama::Llama>(),
    Entry::of::<mistral::Mistral>(),
    Entry::of::<openelm::OpenElm>(),
    Entry::of::<qwen2::Qwen2>(),
    Entry::of::<qwen3::Qwen3>(),
    Entry::of::<smollm3::SmolLm3>(),
];

/// The functions of an [`Architecture`] that are needed before there is one.
pub(super) struct Entry {
    pub family: fn() -> Family,
    from_json: fn(&Json) -> Result<Config>,
    pub from_gguf: fn(Sizes, &mut GgufReader) -> Result<Config>,
}

impl Entry {
    const fn of<A: Architecture>() -> Self {
        Self {
            family: A::family,
            from_json: |json| A::from_json(json).map(|(sizes, architecture)| Config::new(sizes, architecture)),
            from_gguf: |sizes, gguf| Ok(Config::new(sizes, A::from_gguf(gguf)?)),
        }
    }

    /// The family whose `name` is the value of `key`. Where two have that name, [`Family::gguf_marker`] decides.
    fn find(json: &Json, key: &str, name: fn(Family) -> &'static str) -> Result<&'static Self> {
        let wanted: String = json.require(key)?;
        let named = FAMILIES.iter().filter(|entry| name((entry.family)()) == wanted);
        let rank =
            |family: Family| family.gguf_marker.map_or(1, |marker| if json.is_set(&family.gguf_key(marker)) { 2 } else { 0 });
        named.max_by_key(|entry| rank((entry.family)())).with_context(|| {
            let all = BTreeSet::from_iter(FAMILIES.iter().map(|entry| name((entry.family)())));
            format!("`{key}` is `{wanted}`, which is not supported; shadelm runs {}", Vec::from_iter(all).join(", "))
        })
    }

    pub fn of_gguf(keys: &Json) -> Result<&'static Self> {
        Self::find(keys, "general.architecture", |family| family.gguf_architecture)
    }
}

impl Config {
    /// Reads a `config.json`.
    pub(super) fn from_json(json: &Json) -> Result<Self> {
        let entry = Entry::find(json, "model_type", Family::name)?;
        if let Some(quantization) = json.get::<Json>("quantization_config")?.filter(|settings| !settings.0.is_empty()) {
            bail!(
                "the weights are quantized with {}, as `quantization_config` says, which is not supported; take the model's \
                 unquantized folder, with `Options::weights = q8` or q4 to save memory, or a GGUF file of it",
                quantization.get::<String>("quant_method")?.unwrap_or("a method that it does not name".into())
            );
        }
        json.refuse(&["transformers_weights"])?;
        (entry.from_json)(json)
    }
}
