//! Tokenizers that training has made or changed, and that have no files until a run saves them.

use super::{Contents, Conventions, Lexicon, TokenizerSource, settings::read_added};
use crate::{format::json::Json, text::Tokenizer};
use anyhow::Result;
use serde_json::{Value, json};
use std::{collections::BTreeMap, sync::Arc};

/// A `tokenizer.json` with its settings.
#[derive(Debug, PartialEq, Eq)]
pub struct InMemory {
    json: String,
    named: BTreeMap<String, String>,
    template: Option<String>,
}

impl InMemory {
    pub(super) fn contents(&self) -> Result<Contents> {
        Ok(Contents::Json(
            serde_json::from_str(&self.json)?,
            Conventions { named: self.named.clone(), template: self.template.clone() },
        ))
    }
}

impl TokenizerSource {
    fn of_json(json: &Json, Conventions { named, template }: Conventions) -> Result<Self> {
        Ok(Self::InMemory(Arc::new(InMemory { json: serde_json::to_string(json)?, named, template })))
    }

    pub(crate) fn of_lexicon(lexicon: &Lexicon) -> Result<Self> {
        Self::of_json(&lexicon.to_json()?.into(), lexicon.conventions())
    }

    /// The same tokenizer, whose files may then be replaced.
    pub(crate) fn in_memory(&self) -> Result<Self> {
        let (json, conventions) = self.read()?.into_json()?;
        Self::of_json(&json, conventions)
    }

    pub(crate) fn template(&self) -> Result<Option<String>> {
        Ok(self.read()?.into_json()?.1.template)
    }

    /// The same tokenizer with a chat template, these new special `tokens`, and perhaps another EOS.
    pub(crate) fn with_template(&self, template: &str, tokens: &[String], eos: Option<&str>) -> Result<Self> {
        let (mut json, Conventions { mut named, .. }) = self.read()?.into_json()?;
        let (mut added, vocab) = (read_added(&json)?, json.0.get("model").map_or(&Value::Null, |model| &model["vocab"]));
        let size = vocab.as_object().map(|ids| ids.len()).or(vocab.as_array().map(Vec::len)).unwrap_or(0);
        let mut free = added.iter().map(|token| token.id + 1).fold(size, usize::max)..;
        for token in tokens {
            let id = vocab[token].as_u64().map(|id| id as usize).or_else(|| free.next());
            added.push(serde_json::from_value(json!({"id": id, "content": token, "special": true, "normalized": false}))?);
        }
        json.0.insert("added_tokens".into(), json!(added));
        named.extend(eos.map(|eos| ("eos_token".into(), eos.into())));
        Self::of_json(&json, Conventions { named, template: Some(template.into()) })
    }
}

impl Tokenizer {
    /// The tokens that are found whole in a text, each with its id.
    pub(crate) fn added_tokens(&self) -> impl Iterator<Item = (u32, &str)> {
        self.added.iter().map(|(id, text)| (*id, text.as_str()))
    }
}
