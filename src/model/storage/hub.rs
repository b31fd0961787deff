//! Which files of a repository on the hub make up a model or a tokenizer.

#[cfg(test)]
mod tests;

use super::{gguf, huggingface, part::Part};
use crate::{
    format::{
        file::READABLE,
        gguf_split::part_names,
        huggingface::{CONFIG, GENERATION, INDEX, WEIGHTS},
    },
    hub::{Hub, Id, Snapshot},
    model::{
        Config,
        gguf_name::{has_tag, is_gguf, starts_a_model},
    },
    text::{
        EMBEDDING_FILES,
        tokenizer_files::{COMPANIONS, TOKENIZER},
    },
};
use anyhow::{Result, anyhow, bail, ensure};
use std::path::PathBuf;

/// The cached folder, or the file if `id` names one.
pub(super) fn fetch(hub: &Hub, id: &Id, part: Part) -> Result<PathBuf> {
    hub.fetch(id, |snapshot| {
        let within = |prefix| Folder { snapshot, repo: &id.repo, prefix };
        let Some(wanted) = id.file.as_deref() else { return within("").get(part) };
        let prefix = format!("{wanted}/");
        if snapshot.files().any(|name| name.starts_with(&prefix) && !is_gguf(name)) {
            return within(&prefix).get(part);
        }
        let name = if snapshot.has(wanted) { wanted } else { find_gguf(snapshot, &id.repo, wanted)? };
        // These files are read together with their neighbours.
        let (prefix, file) = name.split_at(name.rfind('/').map_or(0, |slash| slash + 1));
        match file {
            CONFIG | INDEX => drop(within(prefix).get(part)?),
            TOKENIZER => within(prefix).get_tokenizer()?,
            _ if file.ends_with(".safetensors") => drop(within(prefix).get_all_but_weights()?),
            // A tokenizer can be taken from a model that cannot run.
            _ if is_gguf(file) && part == Part::Model => {
                let parts = part_names(name).unwrap_or(vec![name.into()]);
                let get = |part: &String| snapshot.get_checked(part, Some(&|start| gguf::check_header(&start.into())));
                return Ok(parts.iter().map(get).collect::<Result<Vec<_>>>()?.swap_remove(0));
            }
            _ => {}
        }
        snapshot.get(name)
    })
}

fn ggufs<'a>(snapshot: &'a Snapshot) -> Vec<&'a str> {
    snapshot.files().filter(|name| starts_a_model(name)).collect()
}

/// The GGUF file that [has the tag](has_tag).
fn find_gguf<'a>(snapshot: &'a Snapshot, repo: &str, tag: &str) -> Result<&'a str> {
    let all = ggufs(snapshot);
    match Vec::from_iter(all.iter().copied().filter(|name| has_tag(name, tag)))[..] {
        [name] => Ok(name),
        [] if all.is_empty() => bail!("{repo} has no file {tag}; it holds: {}", listed(snapshot.files())),
        [] => bail!("{repo} has no file {tag}; its GGUF files are: {}", listed(all)),
        ref several => bail!("{tag} fits several files of {repo}; name one of: {}", several.join(", ")),
    }
}

fn listed<'a>(names: impl IntoIterator<Item = &'a str>) -> String {
    const MAX_NAMES: usize = 40;
    let names = Vec::from_iter(names);
    match names.split_at_checked(MAX_NAMES) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}

/// A repository's root, or a folder in it.
struct Folder<'a> {
    snapshot: &'a Snapshot<'a>,
    repo: &'a str,
    /// Empty, or ending in `/`.
    prefix: &'a str,
}

impl Folder<'_> {
    fn path(&self) -> PathBuf {
        self.snapshot.folder().join(self.prefix).components().collect()
    }

    fn has(&self, name: &str) -> bool {
        self.snapshot.has(&format!("{}{name}", self.prefix))
    }

    fn get(&self, part: Part) -> Result<PathBuf> {
        let (repo, ggufs) = (self.repo, ggufs(self.snapshot));
        let is_there = match part {
            Part::Model => self.has(CONFIG) && (self.has(WEIGHTS) || self.has(INDEX)),
            Part::Tokenizer => self.has(TOKENIZER),
        };
        if !is_there {
            ensure!(
                ggufs.is_empty(),
                "{repo} holds GGUF files; pick one, as {repo}:FILE or by its type, from: {}",
                listed(ggufs)
            );
            let files = listed(self.snapshot.files());
            ensure!(part == Part::Model, "{repo} has no {TOKENIZER}; it holds: {files}");
            bail!("{repo} has no {CONFIG} with safetensors weights; it holds: {files}. {READABLE}; name one file as {repo}:FILE");
        }
        if part == Part::Tokenizer {
            // These two files name the end tokens.
            self.get_present(&[CONFIG, GENERATION])?;
            self.get_tokenizer()?;
            return Ok(self.path());
        }
        let config = self.get_all_but_weights()?;
        self.get_present(&[if self.has(WEIGHTS) { WEIGHTS } else { INDEX }])?;
        for shard in huggingface::text_weight_files(&self.path(), &config)? {
            self.snapshot.get(&format!("{}{shard}", self.prefix))?;
        }
        Ok(self.path())
    }

    /// Refuses a model that cannot run.
    fn get_all_but_weights(&self) -> Result<Config> {
        self.get_present(&[&[CONFIG, GENERATION][..], &EMBEDDING_FILES].concat())?;
        // The user knows the repository's name, and not its long path in the cache.
        let rename = |error| anyhow!(format!("{error:#}").replace(&self.snapshot.folder().display().to_string(), self.repo));
        let (config, _) = huggingface::read_settings(&self.path()).map_err(rename)?;
        self.get_tokenizer().map(|()| config)
    }

    /// `tokenizer.json` comes last, so that the cache never has it without the others.
    fn get_tokenizer(&self) -> Result<()> {
        self.get_present(&[&COMPANIONS[..], &[TOKENIZER]].concat())
    }

    /// Downloads those of `names` that exist.
    fn get_present(&self, names: &[&str]) -> Result<()> {
        let mut present = names.iter().filter(|name| self.has(name));
        present.try_for_each(|name| self.snapshot.get(&format!("{}{name}", self.prefix)).map(drop))
    }
}
