//! Reads a Hugging Face folder: `config.json` and safetensors, whole or in shards.

use crate::{
    format::{
        file::{self, READABLE},
        huggingface::{CONFIG, weight_files},
        json::Json,
        safetensors::read_safetensors,
    },
    model::{Checkpoint, Config, Family, HEAD},
    tensor::{Bytes, DType, Tensor},
    text::{Generation, TokenizerSource},
};
use anyhow::{Context, Result, ensure};
use std::{collections::BTreeMap, path::Path};

/// `weights` is a file to read instead of the folder's usual ones.
pub fn read(folder: &Path, weights: Option<&Path>) -> Result<Checkpoint> {
    let (mut config, generation) = read_settings(folder)?;
    let mut tensors = BTreeMap::new();
    let files = match weights {
        Some(path) => vec![path.to_owned()],
        None => weight_files(folder)?.iter().map(|name| folder.join(name)).collect(),
    };
    for path in files {
        read_tensors(&file::map(&path)?, config.family, &mut tensors).with_context(|| path.display().to_string())?;
    }
    // A tied matrix may be stored under either of its names, or under both.
    if config.tied
        && let Some(head) = tensors.remove(HEAD)
    {
        let name =
            config.layout().into_iter().find(|param| param.kind == "token_embd").context("the model has no embedding")?.name;
        // A merge that trained the head often keeps the config. As in `transformers`, the head then stands on its own.
        config.tied = tensors.get(&name).is_none_or(|embedding| are_equal(embedding, &head));
        tensors.entry(if config.tied { name } else { HEAD.into() }).or_insert(head);
    }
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
    let config = Config::from_json(&Json::read(&path)?).with_context(|| path.display().to_string())?;
    Ok((config, Generation::read(folder)?))
}

fn read_tensors(bytes: &Bytes, family: Family, tensors: &mut BTreeMap<String, Tensor>) -> Result<()> {
    let place = |name: String| {
        let is_buffer = family.buffers.iter().any(|ending| name.ends_with(ending));
        let is_whole = name.starts_with(family.prefix) || name.starts_with("lm_head.");
        let in_layer = name.split('.').any(|part| part.parse::<usize>().is_ok());
        (!is_buffer).then(|| (if is_whole { name } else { format!("{}{name}", family.prefix) }, family.transposed && in_layer))
    };
    for (name, tensor) in read_safetensors(bytes, place)? {
        ensure!(tensors.insert(name.clone(), tensor).is_none(), "the tensor `{name}` is stored twice");
    }
    Ok(())
}
