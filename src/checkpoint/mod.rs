//! Model files of any format, read as one config and one set of named tensors.

mod config;
mod family;
pub(crate) mod file;
mod generation;
mod hub;
mod huggingface;
mod initial;
pub(crate) mod json;
mod llama2c;
pub(crate) mod location;
mod shape;
#[cfg(test)]
mod tests;
pub(crate) mod tokenizer;

pub use config::{Config, Layer, Rotary, Scaling};
pub use family::{Family, HEAD, Role, Slot};
pub use generation::Generation;
pub use tokenizer::TokenizerSource;

use crate::{graph::Pairing, tensor::Tensor};
use anyhow::{Context, Result, bail, ensure};
use location::Part;
use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
};

/// A model as it was stored. Opening one reads no weights.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// What [`Self::open`] was given.
    pub name: String,
    /// How it was stored, in words.
    pub format: String,
    pub config: Config,
    /// Under their full Hugging Face names, with matrices as `[out, in]`, whatever the format. A tied head is left out.
    pub tensors: BTreeMap<String, Tensor>,
    pub generation: Generation,
    pub tokenizer: Option<TokenizerSource>,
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

    /// Makes the tokenizer at a path or hub id the model's own, so that it is the one that is opened and written.
    pub fn set_tokenizer(&mut self, path_or_hub_id: &str) -> Result<()> {
        self.tokenizer = Some(TokenizerSource::find(path_or_hub_id)?);
        Ok(())
    }

    /// Each tensor that has a place in [`Config::layout`], in that order.
    pub fn slots(&self) -> impl Iterator<Item = (Slot, &Tensor)> {
        self.config.layout().into_iter().filter_map(|slot| self.tensors.get(&slot.name).map(|tensor| (slot, tensor)))
    }

    /// The same model, with the rows of q and k in the order that `pairing` needs.
    pub fn with_pairing(&self, pairing: Pairing) -> Result<Self> {
        let mut model = self.clone();
        let Some(rotary) = model.config.rotary.as_mut().filter(|rotary| rotary.pairing != pairing) else { return Ok(model) };
        ensure!(self.config.family == Family::Llama, "only a llama model's rows can be reordered for another RoPE pairing");
        rotary.pairing = pairing;
        for (slot, tensor) in self.slots() {
            if let (Some(layer), "attn_q" | "attn_k") = (slot.layer, slot.kind) {
                let size = self.config.rope(self.config.layers[layer].heads.size)?.head_size();
                let from = |row| match pairing {
                    Pairing::Interleaved => row / 2 + row % 2 * (size / 2),
                    Pairing::HalfSplit => row % (size / 2) * 2 + row / (size / 2),
                };
                model.tensors.insert(slot.name, tensor.reorder((0..size).map(from).collect()));
            }
        }
        Ok(model)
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
