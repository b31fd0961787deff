//! What a user means by a model or a tokenizer: a path, or else a hub id.

use super::part::Part;
use crate::hub::Id;
use anyhow::{Result, bail};
use std::path::{Path, PathBuf};

/// The file or folder that `name` stands for, downloaded if need be.
pub fn resolve(name: &str, part: Part) -> Result<PathBuf> {
    hub_id(name)?.map_or_else(|| Ok(name.into()), |id| download(&id, part))
}

#[cfg(feature = "hub")]
fn download(id: &Id, part: Part) -> Result<PathBuf> {
    super::hub::fetch(&crate::hub::Hub::from_env()?, id, part)
}

#[cfg(not(feature = "hub"))]
fn download(id: &Id, _: Part) -> Result<PathBuf> {
    bail!(
        "{}: no such file or folder; to download from the Hugging Face hub, build shadelm with the Cargo feature `hub`",
        id.repo
    )
}

/// Whether `name` is a whole repository on the hub, whose tokenizer can be had without its weights.
pub fn is_repository(name: &str) -> bool {
    hub_id(name).is_ok_and(|id| id.is_some_and(|id| id.file.is_none()))
}

/// `None` for a path that exists.
fn hub_id(name: &str) -> Result<Option<Id>> {
    if Path::new(name).exists() {
        return Ok(None);
    }
    if name.split_once('/').is_some_and(|(first, _)| first.is_empty() || Path::new(first).is_dir()) {
        bail!("{name}: no such file or folder");
    }
    match Id::parse(name) {
        None if name.contains("://") => {
            bail!("{name} is not the address of a model on the Hugging Face hub; download the file, and name its path")
        }
        None => bail!("{name}: no such file or folder, and a Hugging Face id is owner/name, such as openai-community/gpt2"),
        id => Ok(id),
    }
}
