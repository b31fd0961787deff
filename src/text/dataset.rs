//! What `--data` takes.

use super::{Examples, Reader, Tokens, read_tokens};
use anyhow::{Result, ensure};
use std::path::Path;

/// One file of data.
pub enum Dataset {
    /// Plain text, or a shard.
    Tokens(Tokens),
    /// JSON Lines.
    Examples(Examples),
}

impl Dataset {
    /// The kind is found from the file's name and content.
    pub fn read(path: &Path, reader: &Reader) -> Result<Self> {
        ensure!(
            !path.is_dir(),
            "{} is a folder; name a file in it, such as {}",
            path.display(),
            path.join("train.jsonl").display()
        );
        match Examples::are_in(path) {
            true => Examples::read(path, reader).map(Self::Examples),
            false => read_tokens(path, reader.tokenizer, reader.vocab).map(Self::Tokens),
        }
    }

    /// The most tokens that a sequence feeds to the model, if text is read in windows of `window` and answers whole.
    pub fn longest(&self, window: usize) -> usize {
        let Self::Examples(examples) = self else { return window };
        examples
            .entries
            .iter()
            .map(|entry| if entry.is_text { entry.rows().min(window) } else { entry.rows() })
            .fold(0, usize::max)
    }

    /// The records that take more than one sequence of `seq`.
    pub fn divided(&self, seq: usize) -> usize {
        let Self::Examples(examples) = self else { return 0 };
        examples.entries.iter().filter(|entry| entry.rows() > seq).count()
    }

    /// A hash of the tokens. Saved runs hold it, so it must never change.
    pub fn fingerprint(&self) -> u64 {
        match self {
            Self::Tokens(tokens) => tokens.fingerprint(),
            Self::Examples(examples) => examples.fingerprint,
        }
    }
}
