//! Chooses the kind of tokenizer that runs what a file holds.

use super::{
    Tokenizer, TokenizerSource, bytes, huggingface, scored,
    tokenizer_files::{Contents, Method},
};
use anyhow::{Context, Result};

impl Tokenizer {
    pub(crate) fn read(source: &TokenizerSource) -> Result<Self> {
        match source {
            TokenizerSource::Bytes => Ok(bytes::tokenizer()),
            _ => Self::new(source.read()?).with_context(|| source.to_string()),
        }
    }

    pub(super) fn new(contents: Contents) -> Result<Self> {
        let is_llama2c = matches!(contents, Contents::Llama2c(_));
        match contents {
            Contents::Json(json, conventions) => huggingface::tokenizer(json.0.into(), conventions),
            Contents::Llama2c(lexicon) | Contents::Lexicon(lexicon) => match &lexicon.method {
                Method::Scores { scores, prefix } => scored::tokenizer(&lexicon, scores, *prefix, is_llama2c),
                Method::Merges { .. } | Method::Ranks { .. } => huggingface::tokenizer(lexicon.to_json()?, lexicon.conventions()),
            },
        }
    }
}
