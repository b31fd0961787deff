//! Model files of any format, read as one config and one set of named tensors.

mod config;
mod family;
pub(crate) mod file;
mod generation;
mod hub;
mod huggingface;
pub(crate) mod json;
mod llama2c;
pub(crate) mod location;
mod shape;
#[cfg(test)]
mod tests;

pub use config::{Config, Layer, Rotary, Scaling};
pub use family::{Family, HEAD, Role, Slot};
pub use generation::Generation;

use crate::tensor::Tensor;
use anyhow::{Context, Result, bail, ensure};
use location::Part;
use std::{
    collections::{BTreeMap, BTreeSet},
    path::{Path, PathBuf},
};

/// A model as it was stored. Opening one reads no weights.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// What [`Self::open`] was given.
    pub name: String,
    pub config: Config,
    /// Under their full Hugging Face names, with matrices as `[out, in]`, whatever the format. A tied head is left out.
    pub tensors: BTreeMap<String, Tensor>,
    pub generation: Generation,
    pub tokenizer: Option<TokenizerSource>,
}

/// Where a model's own tokenizer is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum TokenizerSource {
    File(PathBuf),
    /// Each byte of a text is its own id.
    Bytes,
}

impl Checkpoint {
    /// Opens a file, a folder, a hub id (`owner/name[@revision][:file]`) or `shape:NAME`.
    pub fn open(model: &str) -> Result<Self> {
        let checkpoint = match model.strip_prefix("shape:") {
            Some(name) if !Path::new(model).exists() => shape::open(name)?,
            _ => read(&location::resolve(model, Part::Model)?)?,
        };
        Ok(Self { name: model.into(), ..checkpoint })
    }

    /// Fails unless the tensors are exactly those of [`Config::layout`].
    pub fn check(&self) -> Result<()> {
        let layout = self.config.layout();
        for Slot { name, rows, cols, .. } in &layout {
            let Some(tensor) = self.tensors.get(name) else {
                let reason = if name == HEAD { ", and the config does not tie the head to the embedding" } else { "" };
                bail!("{}: the tensor `{name}` is missing{reason}", self.name);
            };
            let found = (tensor.rows(), tensor.cols());
            ensure!(found == (*rows, *cols), "{}: `{name}` is {tensor:?}, but the config makes it {rows}×{cols}", self.name);
        }
        let used: BTreeSet<_> = layout.iter().map(|slot| &slot.name).collect();
        if let Some(name) = self.tensors.keys().find(|name| !used.contains(name)) {
            bail!("{}: the tensor `{name}` has no place in this {} model", self.name, self.config.family.name());
        }
        Ok(())
    }
}

/// Finds the format from the content.
fn read(path: &Path) -> Result<Checkpoint> {
    if path.is_dir() {
        return huggingface::read(path, None);
    }
    if path.ends_with(huggingface::CONFIG) || path.ends_with(huggingface::INDEX) {
        return huggingface::read(file::folder_of(path), None);
    }
    let bytes = file::map(path)?;
    let format = match bytes[..] {
        [_, _, _, _, 0, 0, 0, 0, b'{', ..] => return huggingface::read(file::folder_of(path), Some(path)),
        [b'G', b'G', b'U', b'F', ..] => "a GGUF file",
        [b'P', b'K', 3, 4, ..] | [0x80, 2, 0x8a, 10, ..] => "a PyTorch pickle",
        [b'2', b'4', b'k', b'a', ..] => "a llama2.c checkpoint of version 1 or 2",
        _ => return llama2c::read(path, &bytes).with_context(|| path.display().to_string()),
    };
    bail!("{} is {format}, which is not supported; {READABLE}", path.display())
}

const READABLE: &str = "shadelm reads Hugging Face folders with safetensors weights, and llama2.c checkpoints of version 0";
