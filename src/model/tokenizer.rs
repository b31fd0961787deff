//! Opens the tokenizer that belongs to a model, or that a user names.

use super::{
    Checkpoint,
    storage::{location, part::Part},
};
use crate::text::{Generation, Tokenizer, TokenizerSource, no_tokenizer, tokenizer_files::check_unread};
use anyhow::{Context, Result};
use std::path::Path;

/// The error for text that meets a `model` in which no tokenizer was found.
pub(crate) fn missing_tokenizer(model: &Checkpoint) -> anyhow::Error {
    check_unread(Path::new(&model.name)).err().unwrap_or_else(|| anyhow::Error::msg(no_tokenizer(model.config.vocab)))
}

impl TokenizerSource {
    /// The tokenizer that a user names: a file, a folder or a hub id.
    pub fn find(name: &str) -> Result<Self> {
        Self::at(location::resolve(name, Part::Tokenizer)?)
    }
}

impl Tokenizer {
    /// The tokenizer at `path_or_hub_id`, or else the model's own, or `None` if it has none.
    pub fn open(checkpoint: &Checkpoint, path_or_hub_id: Option<&str>) -> Result<Option<Self>> {
        let named = path_or_hub_id.map(TokenizerSource::find).transpose()?;
        let Some(source) = named.as_ref().or(checkpoint.tokenizer.as_ref()) else { return Ok(None) };
        let name = path_or_hub_id.map_or_else(|| source.to_string(), String::from);
        let tokenizer = Self::read(source)?.for_model(checkpoint.config.vocab, checkpoint.generation.start_token);
        tokenizer.map(Some).with_context(|| {
            format!("{name} is not the tokenizer of {}; name the right one with `Options::tokenizer`", checkpoint.name)
        })
    }

    /// A model's tokenizer, or the one at `path_or_hub_id`, with the size of the vocabulary. It downloads no repository's weights.
    pub fn of_model(model: &str, path_or_hub_id: Option<&str>) -> Result<(Self, usize)> {
        Self::of_adapted(model, None, path_or_hub_id).map(|(tokenizer, vocab, _)| (tokenizer, vocab))
    }

    /// As [`Self::of_model`], with an adapter's own tokenizer before the model's, and with the end tokens that the model names.
    pub fn of_adapted(model: &str, adapter: Option<&Path>, path_or_hub_id: Option<&str>) -> Result<(Self, usize, Vec<u32>)> {
        if location::is_repository(model) {
            let path = location::resolve(path_or_hub_id.unwrap_or(model), Part::Tokenizer)?;
            let (mut source, mut end_tokens) = (TokenizerSource::at(path.clone())?, Vec::new());
            if path_or_hub_id.is_none() {
                end_tokens = Generation::read_end_tokens(&path)?;
                source = adapter.map_or(Ok(None), |folder| TokenizerSource::of_adapter(folder, Some(&source)))?.unwrap_or(source);
            }
            let tokenizer = Self::read(&source)?;
            let vocab = tokenizer.size();
            return Ok((tokenizer, vocab, end_tokens));
        }
        let mut checkpoint = Checkpoint::open(model)?;
        // Which weights the adapter was trained on has no bearing on the ids.
        checkpoint.open_adapter(adapter, path_or_hub_id, true)?;
        let tokenizer = Self::open(&checkpoint, None)?.ok_or_else(|| missing_tokenizer(&checkpoint))?;
        Ok((tokenizer, checkpoint.config.vocab, checkpoint.generation.end_tokens))
    }

    /// A tokenizer with no model: a `tokenizer.json`, its folder or hub id, a GGUF file, or the file of llama2.c or llm.c.
    pub fn load(path_or_hub_id: &str) -> Result<Self> {
        Self::read(&TokenizerSource::find(path_or_hub_id)?)
    }
}
