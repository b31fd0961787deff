//! Opens a file of training or evaluation data, of whichever kind it is.

use super::{
    container::Container,
    jsonl::Examples,
    record::Reader,
    tokens::{Tokens, read_tokens},
};
use crate::{format::file, tensor::MappedFiles};
use anyhow::{Result, bail};
use std::path::Path;

/// One file of data.
pub enum Dataset {
    /// Plain text, or a shard.
    Tokens(Tokens),
    /// JSON Lines.
    Examples(Examples),
}

impl Dataset {
    /// Reads a file, whose kind is found from its name and content.
    pub fn read(path: &Path, reader: &Reader) -> Result<Self> {
        if path.is_dir() {
            let files = path.read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
            let Some(file) = files.filter(|file| file.is_file() && file.extension().is_some()).min() else {
                bail!("{} is a folder; name a file", path.display())
            };
            let pattern = path.join("*").with_extension(file.extension().unwrap_or_default());
            let [path, file, pattern] = [path, &file, &pattern].map(Path::display);
            bail!("{path} is a folder; name a file in it, such as {file}, or for `train` a quoted pattern, such as '{pattern}'");
        }
        match Container::of(path, &file::map(path)?) {
            Container::Json => Examples::read(path, reader).map(Self::Examples),
            _ => read_tokens(path, reader.tokenizer, reader.vocab).map(Self::Tokens),
        }
    }

    /// The files that must not change while the data is in use. Only a shard stays mapped; any other file is read once.
    pub fn mapped_files(&self) -> MappedFiles {
        if let Self::Tokens(tokens) = self { tokens.mapped_files() } else { MappedFiles::default() }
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

    /// How many records take more than one sequence of `seq` tokens.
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
