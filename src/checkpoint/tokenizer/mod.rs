//! Tokenizers as files: finding them, and turning one format into another. `text` is what runs them.

mod huggingface;
mod lexicon;

pub(crate) use huggingface::{SETTINGS, TEMPLATE, TOKENIZER};
pub use lexicon::Lexicon;
pub(crate) use lexicon::{BYTE_TEMPLATE, Kind, Method, Split, spelled_byte};

use super::{
    file,
    location::{self, Part},
};
use anyhow::{Context, Result};
use std::path::{Path, PathBuf};

/// llama2.c's own file, kept beside the `tokenizer.json` that was made from it. Merges cannot tie, as its scores can.
const ORIGINAL: &str = "llama2c_tokenizer.bin";
/// What a tokenizer is called in a folder, best first.
const NAMES: [&str; 4] = [ORIGINAL, TOKENIZER, "tokenizer.bin", "gpt2_tokenizer.bin"];
/// What `transformers` reads beside a `tokenizer.json`.
const COMPANIONS: [&str; 3] = [SETTINGS, "special_tokens_map.json", TEMPLATE];

/// Where a model's tokenizer is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenizerSource {
    /// A file of any format that holds one.
    File(PathBuf),
    /// Each byte of a text is its own id.
    Bytes,
}

impl TokenizerSource {
    /// The tokenizer that a user names: a file, a folder or a hub id.
    pub fn find(name: &str) -> Result<Self> {
        let path = location::resolve(name, Part::Tokenizer)?;
        if !path.is_dir() {
            return Ok(Self::File(path));
        }
        Self::in_folder(&path).with_context(|| format!("{} has no {}", path.display(), NAMES[1..].join(" or ")))
    }

    pub(super) fn in_folder(folder: &Path) -> Option<Self> {
        NAMES.map(|name| folder.join(name)).into_iter().find(|path| path.is_file()).map(Self::File)
    }

    pub(super) fn write_huggingface(&self, folder: &Path) -> Result<()> {
        let Self::File(path) = self else { return huggingface::write(&Lexicon::bytes(), folder) };
        if matches!(file::map(path)?[..], [_, _, 0, 0, ..]) {
            return file::copy(path, &folder.join(ORIGINAL));
        }
        file::copy(path, &folder.join(TOKENIZER))?;
        let mut present = COMPANIONS.into_iter().filter(|name| path.with_file_name(name).exists());
        present.try_for_each(|name| file::copy(&path.with_file_name(name), &folder.join(name)))
    }
}
