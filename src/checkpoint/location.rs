//! What a user means by a model or a tokenizer: a path, or else a hub id.

use super::hub::{Hub, Id};
use anyhow::{Result, bail};
use std::path::{Path, PathBuf};

/// Which of a repository's files are wanted.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Part {
    /// The weights, their settings and the tokenizer.
    Model,
    Tokenizer,
}

/// The file or folder that `name` stands for, downloaded if need be.
pub fn resolve(name: &str, part: Part) -> Result<PathBuf> {
    let path = Path::new(name);
    if path.exists() {
        return Ok(path.into());
    }
    if name.split_once('/').is_some_and(|(first, _)| first.is_empty() || Path::new(first).is_dir()) {
        bail!("{name}: no such file or folder");
    }
    match Id::parse(name) {
        Some(id) => Hub::from_env().fetch(&id, part),
        None => bail!("{name}: no such file or folder, and a Hugging Face id is owner/name, such as openai-community/gpt2"),
    }
}
