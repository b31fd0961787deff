//! Data sets on the Hugging Face hub: `hf://datasets/owner/name[@revision][/file, folder or pattern]`.

use super::source::{HUB_PREFIX, Source, Sources, Split, listed};
use crate::hub::{Hub, Id};
use anyhow::{Context, Result, ensure};
use std::cell::RefCell;

impl Sources {
    /// Downloads only the files that will be read.
    pub(super) fn add_repository(&mut self, hub: &Hub, name: &str, split: Split) -> Result<()> {
        let mut parts = name.trim_start_matches(HUB_PREFIX).trim_end_matches('/').splitn(3, '/');
        let repository = Vec::from_iter(parts.by_ref().take(2)).join("/");
        let path = parts.next().unwrap_or_default();
        let id = Id::parse(&repository).filter(|id| id.file.is_none());
        let id = id.with_context(|| format!("{name} is not the name of a data set, which is {HUB_PREFIX}owner/name[/path]"))?;
        let pattern = glob::Pattern::new(path).with_context(|| format!("{name} has no valid pattern"))?;
        let prefix = if path.is_empty() { String::new() } else { format!("{path}/") };

        // The hub tries the cache first, and keeps the last choice that succeeded.
        let found = RefCell::new(Self::default());
        hub.fetch(&Id { repo: format!("datasets/{}", id.repo), ..id }, |snapshot| {
            let get =
                |file: &str| Ok(Source { name: format!("{HUB_PREFIX}{repository}/{file}"), path: Some(snapshot.get(file)?) });
            let inside = Vec::from_iter(snapshot.files().filter_map(|file| file.strip_prefix(&prefix)).map(String::from));
            let mut sources = Self::default();
            if inside.is_empty() {
                sources.files = snapshot.files().filter(|file| pattern.matches(file)).map(get).collect::<Result<_>>()?;
                let files = Vec::from_iter(snapshot.files());
                ensure!(!sources.files.is_empty(), "{name}: no such file; the data set has {}", listed(&files));
            } else {
                sources.add_folder(name, &inside, split, |file| get(&format!("{prefix}{file}")))?;
            }
            found.replace(sources);
            Ok(snapshot.folder())
        })?;
        let Self { files, validation, notes } = found.into_inner();
        self.files.extend(files);
        self.validation.extend(validation);
        self.notes.extend(notes);
        Ok(())
    }
}
