//! Tokenizers as files: finding them, and turning one format into another. `text` is what runs them.

pub(super) mod gguf;
mod huggingface;
mod lexicon;
pub(crate) mod llama2c;
pub(super) mod llmc;
mod to_json;

pub(crate) use huggingface::{Conventions, SETTINGS, TEMPLATE, TOKENIZER};
pub(crate) use lexicon::{BYTE_TEMPLATE, Kind, Lexicon, Method, Split, byte_piece, spelled_byte};

use super::{
    file,
    gguf::container,
    json::Json,
    location::{self, Part},
};
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};

/// llama2.c's own file, kept beside the `tokenizer.json` that was made from it. Merges cannot tie, as its scores can.
const ORIGINAL: &str = "llama2c_tokenizer.bin";
/// What a tokenizer is called in a folder, best first.
const NAMES: [&str; 4] = [ORIGINAL, TOKENIZER, "tokenizer.bin", llmc::NAME];
/// What is read beside a `tokenizer.json`.
const COMPANIONS: [&str; 4] = [SETTINGS, "special_tokens_map.json", TEMPLATE, ORIGINAL];

/// Fails if moving the files of `new` into the folder `old` would leave some there to be read as the new model's tokenizer.
pub(super) fn check_replaced(old: &Path, new: &Path) -> Result<()> {
    let read = if new.join(TOKENIZER).exists() { COMPANIONS } else { NAMES };
    let stale = Vec::from_iter(read.into_iter().filter(|name| old.join(name).exists() && !new.join(name).exists()));
    ensure!(
        stale.is_empty(),
        "its {} would be read as part of this model's tokenizer; move that away, or name the tokenizer with -z",
        stale.join(" and ")
    );
    Ok(())
}

/// Where a model's tokenizer is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenizerSource {
    /// A `tokenizer.json`, a GGUF file, or the tokenizer file of llama2.c or llm.c.
    File(PathBuf),
    /// Each byte of a text is its own id.
    Bytes,
}

/// What a tokenizer's file holds.
pub(crate) enum Contents {
    Json(Json, Conventions),
    /// Its special tokens are never matched in text, and chat is Llama 2's.
    Llama2c(Lexicon),
    Lexicon(Lexicon),
}

impl Contents {
    /// Finds the format from the content.
    pub fn read(path: &Path) -> Result<Self> {
        let bytes = file::map(path)?;
        let contents = match file::magic(&bytes) {
            Some(container::MAGIC) => gguf::read(&bytes).map(Self::Lexicon),
            Some(llmc::MAGIC) => llmc::read(&bytes).map(Self::Lexicon),
            // The length of the longest piece.
            Some(..=0xffff) => llama2c::read(&bytes).map(Self::Llama2c),
            _ => {
                let json = Json::read(path).with_context(|| {
                    format!(
                        "{} is not a whole tokenizer.json, nor a GGUF file or a tokenizer of llama2.c or llm.c",
                        path.display()
                    )
                });
                return Ok(Self::Json(json?, Conventions::beside(path)?));
            }
        };
        contents.with_context(|| path.display().to_string())
    }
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
        Self::beside(&folder.join(TOKENIZER), &NAMES)
    }

    /// The first of these files that lies beside `path`.
    pub(super) fn beside(path: &Path, names: &[&str]) -> Option<Self> {
        names.iter().map(|name| path.with_file_name(name)).find(|path| path.is_file()).map(Self::File)
    }

    pub(crate) fn lexicon(&self) -> Result<Lexicon> {
        let Self::File(path) = self else { return Ok(Lexicon::bytes()) };
        match Contents::read(path)? {
            Contents::Json(json, conventions) => {
                huggingface::to_lexicon(json, conventions).with_context(|| path.display().to_string())
            }
            Contents::Llama2c(lexicon) | Contents::Lexicon(lexicon) => Ok(lexicon),
        }
    }

    pub(super) fn write_huggingface(&self, folder: &Path) -> Result<()> {
        let Self::File(path) = self else { return huggingface::write(&Lexicon::bytes(), folder) };
        match Contents::read(path)? {
            Contents::Json(..) => {
                file::copy(path, &folder.join(TOKENIZER))?;
                let mut present = COMPANIONS.into_iter().filter(|&name| name != ORIGINAL && path.with_file_name(name).exists());
                present.try_for_each(|name| file::copy(&path.with_file_name(name), &folder.join(name)))
            }
            Contents::Llama2c(lexicon) => {
                file::copy(path, &folder.join(ORIGINAL)).and_then(|()| huggingface::write(&lexicon, folder))
            }
            Contents::Lexicon(lexicon) => huggingface::write(&lexicon, folder),
        }
    }
}
