//! From a model's name to its checkpoint.

use super::{
    Adapter, Checkpoint, shape,
    storage::{
        gguf, huggingface,
        legacy::{gpt_weights, llama2c, llmc, openelm},
        location,
        part::Part,
    },
};
use crate::{
    format::{
        self, file,
        huggingface::{CONFIG, INDEX, PICKLE, weight_files},
    },
    text::TokenizerSource,
};
use anyhow::{Context, Result, bail, ensure};
use std::path::Path;

impl Checkpoint {
    /// Opens a file, a folder, a hub id (`owner/name[@revision][:file]`) or `shape:NAME`.
    ///
    /// The folder of an adapter that names its model gives that model with the adapter [merged](Adapter::merge) in.
    pub fn open(model: &str) -> Result<Self> {
        let Some(base) = Adapter::base_of(Path::new(model))? else { return Self::open_whole(model) };
        let mut base = Self::open_base(&base, Path::new(model))?;
        let adapter = base.open_adapter(Some(Path::new(model)), None, false)?;
        Ok(adapter.map(|adapter| adapter.merge(&base, None)).unwrap_or(base))
    }

    /// Opens the model that the `adapter` names.
    pub(crate) fn open_base(model: &str, adapter: &Path) -> Result<Self> {
        Self::open_whole(model).with_context(|| {
            format!(
                "{0} is an adapter, and its model cannot be opened; name the model, and add `Options::adapter = {0}`",
                adapter.display()
            )
        })
    }

    fn open_whole(model: &str) -> Result<Self> {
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
    /// The adapter's whole modules take their places in the model. `force` takes an adapter that was trained on other weights.
    pub fn open_adapter(&mut self, folder: Option<&Path>, tokenizer: Option<&str>, force: bool) -> Result<Option<Adapter>> {
        tokenizer.map_or(Ok(()), |name| self.set_tokenizer(name))?;
        let Some(folder) = folder else {
            // `transformers` would apply it, but the weights beside it may have it merged in.
            ensure!(
                !Adapter::is_in(Path::new(&self.name)),
                "{0} holds both a model and an adapter; add `Options::adapter = {0}` to apply it, or name {1} for the model alone",
                self.name,
                Path::new(&self.name).join(CONFIG).display()
            );
            return Ok(None);
        };
        let mut adapter = Adapter::read(folder, self, force)?;
        *self = adapter.replace_modules(self);
        match tokenizer {
            Some(_) => adapter.tokenizer = self.tokenizer.clone(),
            None => self.tokenizer = adapter.tokenizer.clone().or(self.tokenizer.take()),
        }
        Ok(Some(adapter))
    }
}

/// Finds the format from the content.
pub(super) fn read(path: &Path) -> Result<Checkpoint> {
    if path.join(gpt_weights::EMBEDDING).exists() && !path.join(CONFIG).exists() {
        return gpt_weights::read(path);
    }
    if path.is_dir() {
        let is_adapter = Adapter::is_in(path) && weight_files(path, |_| true).is_err();
        ensure!(
            !is_adapter,
            "{0} is an adapter and no whole model; name its model, and add `Options::adapter = {0}`",
            path.display()
        );
        return huggingface::read(path, None);
    }
    if path.ends_with(CONFIG) || path.ends_with(INDEX) {
        return huggingface::read(file::folder_of(path), None);
    }
    let bytes = file::map(path)?;
    let read = match (file::magic(&bytes), &bytes[..]) {
        (Some(format::gguf::MAGIC), _) => gguf::read,
        (Some(llama2c::MAGIC), _) => llama2c::read,
        (Some(llmc::MAGIC), _) => llmc::read,
        (Some(openelm::MAGIC), _) => openelm::read,
        (Some(magic), _) if let Some(what) = llmc::other_file(magic) => {
            bail!("{} is not a model file, but {what}", path.display())
        }
        (_, [_, _, _, _, 0, 0, 0, 0, b'{', ..]) => return huggingface::read(file::folder_of(path), Some(path)),
        (_, [b'P', b'K', 3, 4, ..] | [0x80, 2, 0x8a, 10, ..]) => {
            bail!("{} {PICKLE}", path.display())
        }
        _ => llama2c::read,
    };
    read(path, &bytes).with_context(|| path.display().to_string())
}
