//! Reads a Hugging Face folder: `config.json` and safetensors, whole or in shards.

use super::{
    entries::{Entries, place},
    experts,
    names::text_name,
};
use crate::{
    format::{
        file::{self, READABLE},
        huggingface::{CONFIG, weight_files},
        json::Json,
        safetensors::read_safetensors,
    },
    model::{Checkpoint, Config, HEAD, Param, Role},
    tensor::{DType, Tensor},
    text::{Embedding, Generation, TokenizerSource},
};
use anyhow::{Context, Result, ensure};
use std::{
    collections::{BTreeMap, BTreeSet},
    path::Path,
    rc::Rc,
};

/// `weights` is a file to read instead of the folder's usual ones.
pub fn read(folder: &Path, weights: Option<&Path>) -> Result<Checkpoint> {
    let (mut config, generation) = read_settings(folder)?;
    let files = match weights {
        Some(path) => vec![path.to_owned()],
        None => text_weight_files(folder, &config)?.iter().map(|name| folder.join(name)).collect(),
    };
    let mut entries = Entries { folder: folder.into(), left: BTreeMap::new() };
    for path in files.into_iter().map(Rc::<Path>::from) {
        let stored = read_safetensors(&file::map(&path)?).with_context(|| path.display().to_string())?;
        for (name, entry) in
            stored.into_iter().filter_map(|(name, entry)| Some((text_name(config.family, config.is_wrapped, &name)?, entry)))
        {
            ensure!(
                entries.left.insert(name.clone(), (entry, path.clone())).is_none(),
                "{} is stored twice",
                place(&path, &name)
            );
        }
    }
    let tensors = read_tensors(&mut config, entries)?;
    let (name, tokenizer) = (folder.display().to_string(), TokenizerSource::in_folder(folder));
    Ok(Checkpoint { name, format: "Hugging Face".into(), config, tensors, generation, tokenizer })
}

fn are_equal(a: &Tensor, b: &Tensor) -> bool {
    let [a, b] = [a, b].map(|tensor| if a.dtype() == b.dtype() { tensor.clone() } else { tensor.convert(DType::F32) });
    (a.rows(), a.cols()) == (b.rows(), b.cols()) && file::pieces(&a).zip(file::pieces(&b)).all(|(a, b)| *a.bytes() == *b.bytes())
}

pub fn read_settings(folder: &Path) -> Result<(Config, Generation)> {
    let path = folder.join(CONFIG);
    ensure!(path.exists(), "{} has no {CONFIG}; {READABLE}", folder.display());
    let mut config = Config::from_json(&Json::read(&path)?).with_context(|| path.display().to_string())?;
    if let Some(embedding) = Embedding::read(folder)? {
        // Such a folder need not store a head, whatever its config says.
        (config.embedding, config.tied) = (Some(embedding), true);
    }
    Ok((config, Generation::read(folder)?))
}

/// The files that hold any tensor of the language model.
pub fn text_weight_files(folder: &Path, config: &Config) -> Result<BTreeSet<String>> {
    weight_files(folder, |name| text_name(config.family, config.is_wrapped, name).is_some())
}

/// The dimensions that a folder gives a tensor which holds no experts, and whether it swaps them.
pub(super) fn shape(config: &Config, param: &Param) -> (Vec<usize>, bool) {
    match param.role {
        _ if param.is_vector() => (vec![param.cols], false),
        Role::Kernel => (vec![param.rows, 1, param.cols], false),
        _ => (vec![param.rows, param.cols], config.family.transposed && param.layer.is_some()),
    }
}

/// It leaves tensors that are missing, or that have no place, for [`Checkpoint::check`] to name.
fn read_tensors(config: &mut Config, mut entries: Entries) -> Result<BTreeMap<String, Tensor>> {
    let (module, mut tensors) = (config.module(), BTreeMap::new());
    for param in &module.layout {
        let (shape, transposed) = shape(config, param);
        if let Some(count) = param.experts {
            experts::read(param, count, config.family.experts, &mut entries, &mut tensors)?;
        } else if let Some(tensor) = entries.take(&param.name, &shape, transposed)? {
            tensors.insert(param.name.clone(), param.huggingface_order.inverse().apply(&tensor));
        }
    }
    // A tied matrix may be stored under either of its names, or under both.
    if let Some(head) = entries.take(HEAD, &[config.vocab, config.width], false)? {
        let name = &module.layout.iter().find(|param| param.kind == "token_embd").context("the model has no embedding")?.name;
        // A merge that trained the head often keeps the config. As in `transformers`, the head then stands on its own.
        config.tied = tensors.get(name).is_none_or(|embedding| are_equal(embedding, &head));
        tensors.entry(if config.tied { name.clone() } else { HEAD.into() }).or_insert(head);
    }
    module.unused.iter().for_each(|param| entries.skip(&param.name));
    for (name, (entry, file)) in entries.left {
        ensure!(!tensors.contains_key(&name), "{} is stored twice", place(&file, &name));
        tensors.insert(name.clone(), entry.tensor().with_context(|| place(&file, &name))?);
    }
    Ok(tensors)
}
