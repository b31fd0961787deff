//! GGUF files in several parts, as `llama-gguf-split` writes them. The first has the keys, and any may have tensors.

use super::{file, gguf, json::Json};
use crate::tensor::Bytes;
use anyhow::{Context, Result, ensure};
use std::path::{Path, PathBuf};

/// The names of all parts, if `name` ends like `-00002-of-00003.gguf`.
pub fn part_names(name: &str) -> Option<Vec<String>> {
    let (start, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
    let (stem, number) = start.rsplit_once('-')?;
    let [number, count] = [number, count].map(|digits| digits.parse::<u16>().ok().filter(|_| digits.len() == 5));
    let (number, count) = (number?, count?);
    (1..=count).contains(&number).then(|| (1..=count).map(|number| format!("{stem}-{number:05}-of-{count:05}.gguf")).collect())
}

/// Which part a file's keys say it is, from 1, and of how many.
pub fn place(keys: &Json) -> Result<(usize, usize)> {
    let [index, count] = ["split.no", "split.count"].map(|key| keys.get::<u16>(key).map(|value| usize::from(value.unwrap_or(0))));
    Ok((index? + 1, count?.max(1)))
}

/// Every part, in order, of the file that `bytes` at `path` are any part of. A file that is not split is its only part.
pub fn parts(path: &Path, bytes: &Bytes) -> Result<Vec<(PathBuf, Bytes)>> {
    let names = match path.file_name().and_then(|name| part_names(name.to_str()?)) {
        Some(names) if place(&gguf::read_keys(bytes)?)?.1 > 1 => names,
        _ => return Ok(vec![(path.into(), bytes.clone())]),
    };
    let open = |(name, number): (&String, usize)| {
        let (path, count) = (path.with_file_name(name), names.len());
        ensure!(path.exists(), "part {number} of {count} is missing; put {name} in the same folder");
        let bytes = file::map(&path)?;
        ensure!(file::magic(&bytes) == Some(gguf::MAGIC), "{name} is not a GGUF file; download it again");
        let (found, of) = gguf::read_keys(&bytes).and_then(|keys| place(&keys)).with_context(|| name.clone())?;
        ensure!((found, of) == (number, count), "{name} holds part {found} of {of}; give each part its original name");
        Ok((path, bytes))
    };
    names.iter().zip(1..).map(open).collect()
}
