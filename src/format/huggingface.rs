//! The files of a Hugging Face folder: their names, and which of them hold the weights.

use super::{file::READABLE, json::Json};
use anyhow::{Context, Result, anyhow, ensure};
use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    path::Path,
};

pub const CONFIG: &str = "config.json";
pub const GENERATION: &str = "generation_config.json";
pub const WEIGHTS: &str = "model.safetensors";
pub const INDEX: &str = "model.safetensors.index.json";
/// The refusal of a PyTorch pickle, which follows the name of the file.
pub const PICKLE: &str = "is a PyTorch pickle, which is not supported; load the model in transformers and call \
    save_pretrained, which writes safetensors";

/// The names of the files that hold the folder's weights, without the shards in which no tensor `is_wanted`.
pub fn weight_files(folder: &Path, is_wanted: impl Fn(&str) -> bool) -> Result<BTreeSet<String>> {
    if folder.join(WEIGHTS).exists() {
        return Ok([WEIGHTS.into()].into());
    }
    let path = folder.join(INDEX);
    if !path.exists() {
        return Err(no_weights(folder));
    }
    let map: BTreeMap<String, String> = Json::read(&path)?.require("weight_map").with_context(|| path.display().to_string())?;
    let shards: BTreeSet<_> = map.into_iter().filter_map(|(name, shard)| is_wanted(&name).then_some(shard)).collect();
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
