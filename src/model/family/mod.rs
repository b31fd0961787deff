//! One file a family, and the list that finds a file's family.

mod bert;
mod gemma3;
mod gemma4;
pub(super) mod gpt2;
mod gpt_oss;
mod lfm2;
mod lfm3;
pub(super) mod llama;
mod ministral3;
mod mistral;
pub(super) mod openelm;
mod phi3;
mod qwen2;
mod qwen3;
mod qwen3_5;
mod qwen3_5_moe;
mod qwen3_moe;
mod smollm3;

use super::architecture::{Architecture, Config, Family, GgufReader, Sizes};
use crate::format::json::Json;
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::collections::BTreeSet;

const FAMILIES: &[Entry] = &[
    Entry::of::<bert::Bert>(),
    Entry::of::<gemma3::Gemma3>(),
    Entry::of::<gemma4::Gemma4>(),
    Entry::of::<gpt2::Gpt2>(),
    Entry::of::<gpt_oss::GptOss>(),
    Entry::of::<lfm2::Lfm2>(),
    Entry::of::<lfm3::Lfm3>(),
    Entry::of::<llama::Llama>(),
    Entry::of::<ministral3::Ministral3>(),
    Entry::of::<mistral::Mistral>(),
    Entry::of::<openelm::OpenElm>(),
    Entry::of::<phi3::Phi3>(),
    Entry::of::<qwen2::Qwen2>(),
    Entry::of::<qwen3::Qwen3>(),
    Entry::of::<qwen3_5::Qwen35>(),
    Entry::of::<qwen3_5_moe::Qwen35Moe>(),
    Entry::of::<qwen3_moe::Qwen3Moe>(),
    Entry::of::<smollm3::SmolLm3>(),
];

const TIED: &str = "tie_word_embeddings";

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

    /// The family that has the value of `key` among its `names`. Where two have it, [`Family::gguf_marker`] decides.
    fn find(json: &Json, key: &str, names: fn(Family) -> Vec<&'static str>) -> Result<&'static Self> {
        let wanted: String = json.require(key)?;
        let named = FAMILIES.iter().filter(|entry| names((entry.family)()).contains(&wanted.as_str()));
        let rank =
            |family: Family| family.gguf_marker.map_or(1, |marker| if json.is_set(&family.gguf_key(marker)) { 2 } else { 0 });
        named.max_by_key(|entry| rank((entry.family)())).with_context(|| {
            let all = BTreeSet::from_iter(FAMILIES.iter().flat_map(|entry| names((entry.family)())));
            format!("`{key}` is `{wanted}`, which is not supported; shadelm runs {}", Vec::from_iter(all).join(", "))
        })
    }

    pub fn of_gguf(keys: &Json) -> Result<&'static Self> {
        Self::find(keys, "general.architecture", |family| vec![family.gguf_architecture])
    }
}

impl Config {
    /// Reads a `config.json`. Of a multimodal model it reads the language model.
    pub(crate) fn from_json(json: &Json) -> Result<Self> {
        check_storage(json)?;
        let entry = Entry::find(json, "model_type", |family| [&[family.model_type], family.synonyms, family.wrappers].concat())?;
        let family = (entry.family)();
        if !family.wrappers.contains(&json.require::<String>("model_type")?.as_str()) {
            return (entry.from_json)(json);
        }
        let mut text = json.require::<Json>("text_config")?;
        // Either level may tie the head. A stored head that differs from the embedding unties it again.
        let ties = [json.get::<bool>(TIED)?, text.get(TIED)?];
        text.0.insert(TIED.into(), (ties.contains(&Some(true)) || ties == [None; 2]).into());
        let entry = Entry::find(&text, "model_type", |family| [&[family.model_type], family.synonyms].concat());
        let mut config = entry.and_then(|entry| (entry.from_json)(&text)).context("`text_config`")?;
        config.is_wrapped = true;
        Ok(config)
    }
}

/// Refuses weights that are stored in a way that the folder's reader lacks.
fn check_storage(json: &Json) -> Result<()> {
    if let Some(quantization) = json.get::<Json>("quantization_config")?.filter(|settings| !settings.0.is_empty()) {
        let method = quantization.get::<String>("quant_method")?.unwrap_or("a method that it does not name".into());
        ensure!(
            matches!(method.as_str(), "fp8" | "mxfp4"),
            "the weights are quantized with {method}, as `quantization_config` says, which is not supported; take the model's \
             unquantized folder, with `Options::weights = q8` or q4 to save memory, or a GGUF file of it"
        );
        quantization.allow("fmt", &["e4m3"])?;
        quantization.allow("weight_block_size", &[json!([128, 128])])?;
    }
    json.refuse(&["transformers_weights"])
}
