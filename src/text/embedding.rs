//! How a model turns a text into one vector, as sentence-transformers' files or GGUF's keys describe it.

use super::Tokenizer;
use crate::{
    format::{
        file,
        json::{Json, MAX_SIZE},
    },
    graph::Pooling,
};
use anyhow::{Context, Result, bail, ensure};
use std::path::Path;

const MODULES: &str = "modules.json";
const POOLING: &str = "1_Pooling/config.json";
const TRANSFORMER: &str = "sentence_bert_config.json";
const PROMPTS: &str = "config_sentence_transformers.json";

/// The files of a folder that [`Embedding::read`] takes. The one that says to read the others comes last.
pub(crate) const EMBEDDING_FILES: [&str; 4] = [POOLING, TRANSFORMER, PROMPTS, MODULES];

/// Each kind of pooling with its name, its key in older files, and its number in GGUF.
const POOLINGS: [(Pooling, &str, &str, u32); 3] = [
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens", 1),
    (Pooling::First, "cls", "pooling_mode_cls_token", 2),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken", 3),
];

/// The settings of an embedding model.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Embedding {
    /// Which tokens' states make the vector.
    pub pooling: Pooling,
    /// Whether the vector is scaled to a length of 1.
    pub normalize: bool,
    /// The most tokens that the model was meant to take, if it says.
    pub max_tokens: Option<usize>,
    /// Goes before every text.
    pub prompt: String,
    lowercase: bool,
    /// GGUF's way to say that the end token follows every text. In a folder, the tokenizer says it.
    adds_eos: bool,
}

impl Embedding {
    /// What sentence-transformers makes of a model that has none of its files.
    pub fn new(pooling: Pooling) -> Self {
        Self { pooling, normalize: false, max_tokens: None, prompt: String::new(), lowercase: false, adds_eos: false }
    }

    /// `None` for a folder that is not sentence-transformers'.
    pub(crate) fn read(folder: &Path) -> Result<Option<Self>> {
        if !folder.join(MODULES).exists() {
            return Ok(None);
        }
        let within = |name| move || folder.join(name).display().to_string();
        let normalize = read_modules(&file::read_text(&folder.join(MODULES))?).with_context(within(MODULES))?;
        let pooling = Json::read(&folder.join(POOLING))?;
        let mut embedding = Self { normalize, ..Self::new(read_pooling(&pooling).with_context(within(POOLING))?) };
        embedding.prompt = read_prompt(&Json::read_optional(&folder.join(PROMPTS))?).with_context(within(PROMPTS))?;
        if !embedding.prompt.is_empty() {
            pooling.allow("include_prompt", &[true]).with_context(within(POOLING))?;
        }
        embedding.read_transformer(&Json::read_optional(&folder.join(TRANSFORMER))?).with_context(within(TRANSFORMER))?;
        // Newer folders leave the limit to the tokenizer, where a huge number means none.
        let limit = Json::read_optional(&folder.join("tokenizer_config.json"))?.get::<f64>("model_max_length");
        embedding.max_tokens = embedding.max_tokens.or(limit
            .ok()
            .flatten()
            .map(|limit| limit as usize)
            .filter(|limit| (1..=MAX_SIZE).contains(limit)));
        Ok(Some(embedding))
    }

    fn read_transformer(&mut self, json: &Json) -> Result<()> {
        json.allow("transformer_task", &["feature-extraction"])?;
        json.refuse(&["processing_kwargs", "query_expansion"])?;
        let modalities = json.get::<Json>("modality_config")?.unwrap_or_default();
        ensure!(
            modalities.0.keys().all(|name| name == "text"),
            "`modality_config` names more than `text`, which is not supported"
        );
        (self.max_tokens, self.lowercase) = (json.optional_size("max_seq_length")?, json.is_set("do_lower_case"));
        Ok(())
    }

    /// `None` unless the key `pooling_type` is set. llama.cpp's server normalizes every embedding.
    pub(crate) fn from_gguf(keys: &Json, pooling_type: &str) -> Result<Option<Self>> {
        keys.allow(pooling_type, &[0, 1, 2, 3])?;
        let (number, adds_eos) = (keys.get(pooling_type)?, keys.is_set("tokenizer.ggml.add_eos_token"));
        Ok(POOLINGS.iter().find(|kind| Some(kind.3) == number).map(|kind| Self {
            normalize: true,
            adds_eos,
            ..Self::new(kind.0)
        }))
    }

    /// The ids of a text between its special tokens. With `truncate`, the text is cut so that there are at most that many.
    pub fn encode(&self, tokenizer: &Tokenizer, text: &str, truncate: Option<usize>) -> Result<Vec<u32>> {
        let text = format!("{}{text}", self.prompt);
        let mut ids = tokenizer.encode(&if self.lowercase { text.to_lowercase() } else { text })?;
        let suffix = if self.adds_eos { tokenizer.eos.as_slice() } else { &tokenizer.suffix };
        ids.truncate(truncate.unwrap_or(usize::MAX).saturating_sub(tokenizer.prefix.len() + suffix.len()));
        Ok([&tokenizer.prefix, &ids[..], suffix].concat())
    }
}

/// Scales a vector to a length of 1, as `torch.nn.functional.normalize` does.
pub(crate) fn normalize(vector: &mut [f32]) {
    let length = vector.iter().map(|&x| f64::from(x).powi(2)).sum::<f64>().sqrt().max(1e-12);
    vector.iter_mut().for_each(|x| *x = (f64::from(*x) / length) as f32);
}

/// Returns whether the last module normalizes.
fn read_modules(text: &str) -> Result<bool> {
    let modules: Vec<Json> = serde_json::from_str(text).context("it is no list of modules")?;
    let kinds = modules.iter().map(|module| Ok(module.require::<String>("type")?.rsplit('.').next().unwrap_or_default().into()));
    let kinds = kinds.collect::<Result<Vec<String>>>()?;
    ensure!(
        kinds.len() >= 2 && ["Transformer", "Pooling", "Normalize"].get(..kinds.len()).is_some_and(|known| kinds == known),
        "the modules are {}, which is not supported; shadelm has Transformer, Pooling and an optional Normalize",
        kinds.join(", ")
    );
    modules[0].allow("path", &[""])?;
    modules[1].allow("path", &["1_Pooling"])?;
    Ok(kinds.len() == 3)
}

fn read_pooling(json: &Json) -> Result<Pooling> {
    let older = json.0.keys().filter(|key| key.starts_with("pooling_mode_") && json.is_set(key));
    let modes = json.one_or_list("pooling_mode")?.unwrap_or_else(|| older.cloned().collect());
    match POOLINGS.iter().find(|(_, name, key, _)| modes == [*name] || modes == [*key]) {
        Some(&(pooling, ..)) => Ok(pooling),
        None if modes.is_empty() => Ok(Pooling::Mean),
        None => bail!("the pooling `{}` is not supported; shadelm has mean, cls and lasttoken", modes.join(" and ")),
    }
}

fn read_prompt(json: &Json) -> Result<String> {
    json.refuse(&["truncate_dim"])?;
    json.get::<String>("default_prompt_name")?.map_or(Ok(String::new()), |name| json.require::<Json>("prompts")?.require(&name))
}
