//! Hugging Face folders: `config.json` and safetensors, whole or in shards.

mod write;

use super::{Checkpoint, Config, Generation, HEAD, READABLE, TokenizerSource, family::Spec, file, json::Json};
use crate::tensor::{Bytes, DType, Tensor};
use anyhow::{Context, Result, anyhow, bail, ensure};
use safetensors::{Dtype, SafeTensorError, SafeTensors, tensor::TensorInfo};
use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    path::Path,
};

pub(super) const CONFIG: &str = "config.json";
pub(super) const GENERATION: &str = "generation_config.json";
pub(super) const WEIGHTS: &str = "model.safetensors";
pub(super) const INDEX: &str = "model.safetensors.index.json";
/// Follows the name of such a file.
pub(super) const PICKLE: &str = "is a PyTorch pickle, which is not supported; load the model in transformers and call \
    save_pretrained, which writes safetensors";

/// `weights` is a file to read instead of the folder's usual ones.
pub(super) fn read(folder: &Path, weights: Option<&Path>) -> Result<Checkpoint> {
    let (mut config, generation) = read_settings(folder)?;
    let spec = config.family.spec();
    let mut tensors = BTreeMap::new();
    let files = match weights {
        Some(path) => vec![path.to_owned()],
        None => weight_files(folder)?.iter().map(|name| folder.join(name)).collect(),
    };
    for path in files {
        read_tensors(&file::map(&path)?, spec, &mut tensors).with_context(|| path.display().to_string())?;
    }
    // A tied matrix may be stored under either of its names, or under both.
    if config.tied
        && let Some(head) = tensors.remove(HEAD)
    {
        // A merge that trained the head often keeps the config. As in `transformers`, the head then stands on its own.
        config.tied = tensors.get(spec.embedding).is_none_or(|embedding| are_equal(embedding, &head));
        tensors.entry(if config.tied { spec.embedding } else { HEAD }.into()).or_insert(head);
    }
    let (name, tokenizer) = (folder.display().to_string(), TokenizerSource::in_folder(folder));
    Ok(Checkpoint { name, format: "Hugging Face".into(), config, tensors, generation, tokenizer })
}

fn are_equal(a: &Tensor, b: &Tensor) -> bool {
    let [a, b] = [a, b].map(|tensor| if a.dtype() == b.dtype() { tensor.clone() } else { tensor.convert(DType::F32) });
    (a.rows(), a.cols()) == (b.rows(), b.cols()) && file::pieces(&a).zip(file::pieces(&b)).all(|(a, b)| *a.bytes() == *b.bytes())
}

pub(super) fn read_settings(folder: &Path) -> Result<(Config, Generation)> {
    let path = folder.join(CONFIG);
    ensure!(path.exists(), "{} has no {CONFIG}; {READABLE}", folder.display());
    let config = Config::from_json(&Json::read(&path)?).with_context(|| path.display().to_string())?;
    Ok((config, Generation::read(folder)?))
}

/// The names of the files that hold the folder's weights.
pub(super) fn weight_files(folder: &Path) -> Result<BTreeSet<String>> {
    if folder.join(WEIGHTS).exists() {
        return Ok([WEIGHTS.into()].into());
    }
    let path = folder.join(INDEX);
    if !path.exists() {
        return Err(no_weights(folder));
    }
    let map: BTreeMap<String, String> = Json::read(&path)?.require("weight_map").with_context(|| path.display().to_string())?;
    let shards: BTreeSet<_> = map.into_values().collect();
    for shard in &shards {
        ensure!(Path::new(shard).file_name() == Some(shard.as_ref()), "{}: `{shard}` is not in its folder", path.display());
    }
    Ok(shards)
}

/// Says what a folder without the usual files of weights holds instead.
fn no_weights(folder: &Path) -> anyhow::Error {
    let files = BTreeSet::from_iter(folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()));
    let find = |is_it: fn(&str) -> bool| files.iter().find(|path| path.file_name().and_then(OsStr::to_str).is_some_and(is_it));
    let lack = format!("{} has neither {WEIGHTS} nor {INDEX}", folder.display());
    if let Some(path) = find(|name| name.starts_with("pytorch_model") && name.ends_with(".bin") || name.ends_with(".pth")) {
        anyhow!("{} {PICKLE}", path.display())
    } else if let Some(path) = find(|name| name.ends_with(".safetensors") && name.contains("-of-")) {
        anyhow!("{lack}, which would list shards such as {}; copy that file from the model's repository", path.display())
    } else if let Some(path) =
        find(|name| name.ends_with(".gguf") || name.ends_with(".safetensors") && !name.starts_with("adapter"))
    {
        anyhow!("{lack}; if {} is the model, name that file", path.display())
    } else {
        anyhow!("{lack}; {READABLE}")
    }
}

fn read_tensors(bytes: &Bytes, spec: &Spec, tensors: &mut BTreeMap<String, Tensor>) -> Result<()> {
    let place = |name: String| {
        let is_buffer = spec.buffers.iter().any(|ending| name.ends_with(ending));
        let is_whole = name.starts_with(spec.prefix) || name.starts_with("lm_head.");
        let in_layer = name.split('.').any(|part| part.parse::<usize>().is_ok());
        (!is_buffer).then(|| (if is_whole { name } else { format!("{}{name}", spec.prefix) }, spec.transposed && in_layer))
    };
    for (name, tensor) in read_safetensors(bytes, place)? {
        ensure!(tensors.insert(name.clone(), tensor).is_none(), "the tensor `{name}` is stored twice");
    }
    Ok(())
}

/// `place` gives a stored tensor its name and says whether it is transposed, or leaves it out.
pub(super) fn read_safetensors(bytes: &Bytes, place: impl Fn(String) -> Option<(String, bool)>) -> Result<Vec<(String, Tensor)>> {
    let (header, metadata) = SafeTensors::read_metadata(bytes).map_err(|error| {
        let cause = match error {
            SafeTensorError::HeaderTooLarge => "not a safetensors file",
            SafeTensorError::HeaderTooSmall | SafeTensorError::InvalidHeaderLength => "truncated within its header",
            SafeTensorError::MetadataIncompleteBuffer => "truncated, or longer than its header says",
            _ => return anyhow::Error::msg(format!("the safetensors header is damaged: {error}")),
        };
        anyhow::Error::msg(format!("the file ({} bytes) is {cause}", bytes.len()))
    })?;
    let data = bytes.slice(size_of::<u64>() + header..bytes.len());
    let mut tensors = Vec::new();
    for (name, info) in BTreeMap::from_iter(metadata.tensors()) {
        if let Some((name, transposed)) = place(name) {
            let tensor = read_tensor(info, &data, transposed).with_context(|| format!("the tensor `{name}`"))?;
            tensors.push((name, tensor));
        }
    }
    Ok(tensors)
}

fn read_tensor(info: &TensorInfo, data: &Bytes, transposed: bool) -> Result<Tensor> {
    let dtype = match info.dtype {
        Dtype::F32 => DType::F32,
        Dtype::F16 => DType::F16,
        Dtype::BF16 => DType::Bf16,
        other => bail!("the type {other} is not supported; shadelm reads F32, F16 and BF16"),
    };
    let bytes = data.slice(info.data_offsets.0..info.data_offsets.1);
    match info.shape[..] {
        [cols] => Tensor::new(1, cols, dtype, bytes),
        [cols, rows] if transposed => Tensor::transposed(rows, cols, dtype, bytes),
        [rows, cols] => Tensor::new(rows, cols, dtype, bytes),
        _ => bail!("the shape {:?} is neither a vector nor a matrix", info.shape),
    }
}
