//! Notices when a mapped file is written to. Its map would then show the new bytes, or none.

use anyhow::{Result, ensure};
use std::{
    collections::BTreeMap,
    fs::{self, Metadata},
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::SystemTime,
};

static ALL: Mutex<MappedFiles> = Mutex::new(MappedFiles(BTreeMap::new()));

fn all() -> MutexGuard<'static, MappedFiles> {
    ALL.lock().unwrap_or_else(PoisonError::into_inner)
}

/// What a file was like when it was mapped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Stamp {
    inode: u64,
    length: u64,
    modified: Option<SystemTime>,
}

impl Stamp {
    fn of(metadata: &Metadata) -> Self {
        #[cfg(unix)]
        let inode = std::os::unix::fs::MetadataExt::ino(metadata);
        #[cfg(not(unix))]
        let inode = 0;
        Self { inode, length: metadata.len(), modified: metadata.modified().ok() }
    }
}

/// Files that were mapped, each as it was then. They are known by path, since there may be more than a process can keep open.
#[derive(Clone, Debug, Default)]
pub struct MappedFiles(BTreeMap<PathBuf, Stamp>);

impl MappedFiles {
    /// Notes a file that is being mapped.
    pub(super) fn register(path: PathBuf, metadata: &Metadata) -> Self {
        let file = Self([(path, Stamp::of(metadata))].into());
        all().extend(&file);
        file
    }

    /// Every file that this process has mapped so far: models, their settings and tokenizers, adapters and data.
    pub fn all() -> Self {
        all().clone()
    }

    pub(crate) fn extend(&mut self, other: &Self) {
        self.0.extend(other.0.clone());
    }

    /// Their absolute paths.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.keys().map(PathBuf::as_path)
    }

    /// Fails if one has been written to since. A file that was deleted, or replaced by a rename, keeps its bytes and passes.
    pub fn check(&self) -> Result<()> {
        for (path, then) in &self.0 {
            let now = fs::metadata(path).map_or(*then, |metadata| Stamp::of(&metadata));
            ensure!(
                now == *then || now.inode != then.inode,
                "{} changed on disk while it was in use; start again, and replace a file in use with `mv` and not `cp`",
                path.display()
            );
        }
        Ok(())
    }
}
