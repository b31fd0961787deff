//! Model files of any format, read as one config and one set of named tensors, and written back out.

mod adapter;
pub(crate) mod aside;
mod config;
mod convert;
mod cursor;
mod family;
pub(crate) mod file;
mod generation;
mod gguf;
mod gpt_weights;
#[cfg(feature = "hub")]
mod hub;
mod huggingface;
mod initial;
mod int8;
pub(crate) mod json;
mod llama2c;
mod llmc;
pub(crate) mod location;
mod openelm;
mod shape;
mod statistics;
mod summary;
#[cfg(test)]
mod tests;
pub(crate) mod tokenizer;

pub use adapter::{Adapter, MAX_RANK};
pub use aside::abandon_writes;
pub use config::{Config, Layer, Rotary, Scaling};
pub use convert::{Conversion, Converted, Format};
pub use family::{Family, HEAD, Role, Slot};
pub use file::{check_output, write_atomically};
pub use generation::Generation;
pub use statistics::{Statistics, TensorStatistics};
pub use summary::Summary;
pub use tokenizer::TokenizerSource;

use crate::{
    graph::Pairing,
    tensor::{DType, Tensor},
};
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
    /// The family and its sizes, which decide what `tensors` must hold.
    pub config: Config,
    /// Under their full Hugging Face names, with matrices as `[out, in]`, whatever the format. A tied head is left out.
    pub tensors: BTreeMap<String, Tensor>,
    /// Its default sampling, and its start and end tokens.
    pub generation: Generation,
    /// Found beside or inside the model, and not read yet.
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

    /// Opens the adapter in `folder`, if any, and settles the tokenizer: the one named, else the adapter's, else the model's.
    ///
    /// `force` takes an adapter that was trained on other weights.
    pub fn open_adapter(&mut self, folder: Option<&Path>, tokenizer: Option<&str>, force: bool) -> Result<Option<Adapter>> {
        tokenizer.map_or(Ok(()), |name| self.set_tokenizer(name))?;
        let Some(folder) = folder else {
            // `transformers` would apply it, but the weights beside it may have it merged in.
            ensure!(
                !Adapter::is_in(Path::new(&self.name)),
                "{0} holds both a model and an adapter; add --adapter {0} to apply it, or name {1} for the model alone",
                self.name,
                Path::new(&self.name).join(huggingface::CONFIG).display()
            );
            return Ok(None);
        };
        let mut adapter = Adapter::read(folder, self, force)?;
        match tokenizer {
            Some(_) => adapter.tokenizer = self.tokenizer.clone(),
            None => self.tokenizer = adapter.tokenizer.clone().or(self.tokenizer.take()),
        }
        Ok(Some(adapter))
    }

    /// The sizes and settings, under the keys of `config.json` and `generation_config.json`.
    pub(crate) fn settings(&self) -> Result<json::Json> {
        Ok(self.config.to_json()?.with(Some(self.generation.to_json())))
    }

    /// Each tensor that has a place in [`Config::layout`], in that order.
    pub fn slots(&self) -> impl Iterator<Item = (Slot, &Tensor)> {
        self.config.layout().into_iter().filter_map(|slot| self.tensors.get(&slot.name).map(|tensor| (slot, tensor)))
    }

    /// Converts every matrix that multiplies or embeds tokens, as `--weights` does.
    pub fn convert_matrices(&mut self, dtype: DType) {
        for slot in self.config.layout().into_iter().filter(Slot::is_matrix) {
            self.tensors.entry(slot.name).and_modify(|tensor| *tensor = tensor.convert(dtype));
        }
    }

    /// The same model, with the rows of q and k in the order that `pairing` needs.
    pub fn with_pairing(&self, pairing: Pairing) -> Result<Self> {
        let mut model = self.clone();
        let Some(rotary) = model.config.rotary.as_mut().filter(|rotary| rotary.pairing != pairing) else { return Ok(model) };
        ensure!(self.config.family == Family::Llama, "only a llama model's rows can be reordered for another RoPE pairing");
        rotary.pairing = pairing;
        for (slot, tensor) in self.slots() {
            model.tensors.insert(slot.name.clone(), self.for_pairing(&slot, tensor, self.pairing(), pairing)?);
        }
        Ok(model)
    }

    /// The pairing that the rows of q and k are stored for. With no RoPE, that is Hugging Face's.
    fn pairing(&self) -> Pairing {
        self.config.rotary.as_ref().map_or(Pairing::HalfSplit, |rotary| rotary.pairing)
    }

    /// A tensor with a row for each of the `slot`'s, reordered for another pairing.
    fn for_pairing(&self, slot: &Slot, tensor: &Tensor, from: Pairing, to: Pairing) -> Result<Tensor> {
        let (Some(layer), "attn_q" | "attn_k", true) = (slot.layer, slot.kind, from != to) else { return Ok(tensor.clone()) };
        let size = self.config.rope(self.config.layers[layer].heads.size)?.head_size();
        let source = |row| match to {
            Pairing::Interleaved => row / 2 + row % 2 * (size / 2),
            Pairing::HalfSplit => row % (size / 2) * 2 + row / (size / 2),
        };
        Ok(tensor.reorder((0..size).map(source).collect()))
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
    if path.join(gpt_weights::EMBEDDING).exists() && !path.join(huggingface::CONFIG).exists() {
        return gpt_weights::read(path);
    }
    if path.is_dir() {
        let is_adapter = Adapter::is_in(path) && huggingface::weight_files(path).is_err();
        ensure!(!is_adapter, "{0} is an adapter and no whole model; name its model, and add --adapter {0}", path.display());
        return huggingface::read(path, None);
    }
    if path.ends_with(huggingface::CONFIG) || path.ends_with(huggingface::INDEX) {
        return huggingface::read(file::folder_of(path), None);
    }
    let bytes = file::map(path)?;
    let read = match (file::magic(&bytes), &bytes[..]) {
        (Some(gguf::container::MAGIC), _) => gguf::read,
        (Some(llama2c::MAGIC), _) => llama2c::read,
        (Some(llmc::MAGIC), _) => llmc::read,
        (Some(openelm::MAGIC), _) => openelm::read,
        (Some(magic), _) if let Some(what) = llmc::other_file(magic) => {
            bail!("{} is not a model file, but {what}", path.display())
        }
        (_, [_, _, _, _, 0, 0, 0, 0, b'{', ..]) => return huggingface::read(file::folder_of(path), Some(path)),
        (_, [b'P', b'K', 3, 4, ..] | [0x80, 2, 0x8a, 10, ..]) => {
            bail!("{} {}", path.display(), huggingface::PICKLE)
        }
        _ => llama2c::read,
    };
    read(path, &bytes).with_context(|| path.display().to_string())
}

const READABLE: &str = "shadelm reads Hugging Face folders with safetensors weights, GGUF, the checkpoints of llama2.c and llm.c, \
    the OpenELM int8 file and gpt_weights folders";
