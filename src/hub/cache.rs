//! One repository's part of the cache.
//!
//! `blobs/HASH` holds a file's bytes, `snapshots/COMMIT/NAME` links to it, and `refs/BRANCH` holds a commit.

use anyhow::{Context, Result};
use std::{
    collections::BTreeSet,
    fs::{self, File},
    io::{self, Write},
    path::{Path, PathBuf},
};

pub const SHA1_DIGITS: usize = 40;
pub const SHA256_DIGITS: usize = 64;

pub fn is_hash(text: &str, digits: usize) -> bool {
    text.len() == digits && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

pub struct Cache {
    root: PathBuf,
    locks: PathBuf,
}

impl Cache {
    pub fn new(cache: &Path, repo: &str) -> Self {
        Self::in_folder(cache, &super::id::with_kind(repo).replace('/', "--"))
    }

    /// `name` is that of the repository's folder.
    pub fn in_folder(cache: &Path, name: &str) -> Self {
        Self { root: cache.join(name), locks: cache.join(".locks").join(name) }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn snapshot(&self, commit: &str) -> PathBuf {
        self.root.join("snapshots").join(commit)
    }

    pub fn blob(&self, hash: &str) -> PathBuf {
        self.root.join("blobs").join(hash)
    }

    /// The cached commit that a branch, a tag or a commit stands for.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let commit = fs::read_to_string(self.root.join("refs").join(revision)).unwrap_or_else(|_| revision.into());
        Some(commit.trim().to_owned()).filter(|commit| is_hash(commit, SHA1_DIGITS) && self.snapshot(commit).is_dir())
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> Result<()> {
        if self.commit_of(revision).as_deref() == Some(commit) {
            return Ok(());
        }
        let path = self.root.join("refs").join(revision);
        let write = || {
            // A temporary file is private by default, and others may share the cache.
            let mut file = tempfile::Builder::new().make_in(create_parent(&path)?, |path| File::create_new(path))?;
            file.write_all(commit.as_bytes())?;
            anyhow::Ok(file.persist(&path)?)
        };
        write().map(drop).with_context(|| format!("cannot write {}", path.display()))
    }

    /// The names of a commit's cached files.
    pub fn files(&self, commit: &str) -> Result<BTreeSet<String>> {
        let (mut files, mut folders) = (BTreeSet::new(), vec![String::new()]);
        while let Some(folder) = folders.pop() {
            for entry in fs::read_dir(self.snapshot(commit).join(&folder))? {
                let entry = entry?;
                let name = format!("{folder}{}", entry.file_name().display());
                if entry.file_type()?.is_dir() {
                    folders.push(name + "/");
                } else if entry.path().exists() {
                    files.insert(name);
                }
            }
        }
        Ok(files)
    }

    /// Waits until no other process is downloading this blob, and keeps them off until the file is dropped.
    pub fn lock(&self, hash: &str, on_wait: impl FnOnce()) -> Result<File> {
        let path = self.locks.join(format!("{hash}.lock"));
        let lock = || {
            create_parent(&path)?;
            let file = File::options().write(true).create(true).truncate(false).open(&path)?;
            match file.try_lock() {
                Err(fs::TryLockError::WouldBlock) => {
                    on_wait();
                    file.lock()?;
                }
                // Some network file systems have no locks. There the hash shows if two downloads got mixed.
                Ok(()) | Err(fs::TryLockError::Error(_)) => {}
            }
            io::Result::Ok(file)
        };
        lock().with_context(|| format!("cannot write {}", path.display()))
    }

    /// Makes a blob appear at `path` in a snapshot, by a link or a rename. Neither copies the blob or can stop halfway.
    pub fn link(&self, hash: &str, path: &Path) -> Result<()> {
        #[cfg(unix)]
        use std::os::unix::fs::symlink;
        #[cfg(windows)]
        use std::os::windows::fs::symlink_file as symlink;

        let link = || {
            let depth = create_parent(path)?.strip_prefix(&self.root)?.components().count();
            // A link whose blob was deleted may be in the way.
            if path.is_symlink() {
                fs::remove_file(path)?;
            }
            let relative = PathBuf::from_iter(std::iter::repeat_n("..", depth).chain(["blobs", hash]));
            // Windows lets few users make symbolic links, and FAT has no links of either kind.
            let blob = self.blob(hash);
            anyhow::Ok(symlink(relative, path).or_else(|_| fs::hard_link(&blob, path)).or_else(|_| fs::rename(&blob, path))?)
        };
        link().with_context(|| format!("cannot write {}", path.display()))
    }
}

pub fn create_parent(path: &Path) -> io::Result<&Path> {
    let parent = path.parent().unwrap_or(path);
    fs::create_dir_all(parent).map(|()| parent)
}
