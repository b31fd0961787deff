//! What the cache holds, and deleting from it. Other programs share the cache, so nothing else in it is touched.

use super::{Hub, cache::Cache};
use anyhow::{Context, Result, ensure};
use std::{
    collections::{BTreeMap, BTreeSet},
    fs,
    path::{Path, PathBuf},
};

/// Some files of one repository in the cache.
pub struct Cached {
    /// `owner/name`, or `datasets/owner/name`.
    pub repo: String,
    /// Their names in the repository.
    pub files: BTreeSet<String>,
    /// The disk space that deleting them frees.
    pub bytes: u64,
    /// The files and folders that deleting them removes.
    paths: Vec<PathBuf>,
}

impl Hub {
    /// Every model and data set in the cache, by name.
    pub fn cached(&self) -> Result<Vec<Cached>> {
        self.repos()?.iter().map(|(repo, cache)| whole(repo, cache)).collect()
    }

    /// The one of [`Self::cached`] that has this name.
    pub fn find(&self, repo: &str) -> Result<Option<Cached>> {
        self.repos()?.get(repo).map(|cache| whole(repo, cache)).transpose()
    }

    /// All that the cache has of a repository: every revision, and unfinished downloads.
    pub fn whole(&self, repo: &str) -> Result<Cached> {
        whole(repo, &self.cache_of(repo)?)
    }

    /// The files of one `revision`, or of all, whose names are `wanted`. A blob that any other file links to stays.
    pub fn part(&self, repo: &str, revision: Option<&str>, wanted: impl Fn(&str) -> bool) -> Result<Cached> {
        let cache = self.cache_of(repo)?;
        let commit =
            revision.map(|name| cache.commit_of(name).with_context(|| format!("the cache has no revision {name} of {repo}")));
        let commit = commit.transpose()?;
        let is_chosen = |link: &Link| commit.as_ref().is_none_or(|commit| *commit == link.commit) && wanted(&link.name);
        let (chosen, kept): (Vec<_>, Vec<_>) = links(&cache)?.into_iter().partition(is_chosen);
        if kept.is_empty() && !chosen.is_empty() {
            return whole(repo, &cache);
        }
        let root = cache.root().canonicalize()?;
        let is_freed = |target: &PathBuf| target.starts_with(&root) && kept.iter().all(|link| link.target != *target);
        let freed = BTreeSet::from_iter(chosen.iter().map(|link| link.target.clone()).filter(is_freed));
        let paths = chosen.iter().map(|link| cache.snapshot(&link.commit).join(&link.name)).chain(freed.clone()).collect();
        Ok(Cached { repo: repo.into(), files: chosen.into_iter().map(|link| link.name).collect(), bytes: size(freed), paths })
    }

    fn repos(&self) -> Result<BTreeMap<String, Cache>> {
        let repo = |folder: String| {
            let repo = folder.strip_prefix("models--").or(folder.starts_with("datasets--").then_some(&folder))?;
            Some((repo.replace("--", "/"), Cache::in_folder(&self.cache, &folder)))
        };
        Ok(names_in(&self.cache)?.into_iter().filter_map(repo).collect())
    }

    fn cache_of(&self, repo: &str) -> Result<Cache> {
        let cache = Cache::new(&self.cache, repo);
        ensure!(cache.root().is_dir(), "{repo} is not in the cache at {}", self.cache.display());
        Ok(cache)
    }
}

impl Cached {
    pub fn delete(self) -> Result<()> {
        // A file that is no link is listed twice, as its own target.
        for path in self.paths.iter().filter(|path| path.exists()) {
            ensure!(
                !(path.is_dir() && path.is_symlink()),
                "{} is a link to a folder outside the cache; delete that yourself",
                path.display()
            );
            let deleted = if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) };
            deleted.with_context(|| format!("cannot delete {}", path.display()))?;
        }
        Ok(())
    }
}

fn whole(repo: &str, cache: &Cache) -> Result<Cached> {
    let links = links(cache)?;
    let blobs = names_in(&cache.blob(""))?.into_iter().map(|hash| cache.blob(&hash));
    // Without symbolic links, a file is in its snapshot alone, or is a hard link to its blob.
    let bytes = size(blobs).max(size(BTreeSet::from_iter(links.iter().map(|link| link.target.clone()))));
    Ok(Cached {
        repo: repo.into(),
        files: links.into_iter().map(|link| link.name).collect(),
        bytes,
        paths: vec![cache.root().into()],
    })
}

/// A file of a snapshot.
struct Link {
    commit: String,
    name: String,
    /// Where its bytes are.
    target: PathBuf,
}

fn links(cache: &Cache) -> Result<Vec<Link>> {
    let mut links = Vec::new();
    for commit in names_in(&cache.snapshot(""))?.into_iter().filter(|commit| cache.snapshot(commit).is_dir()) {
        for name in cache.files(&commit)? {
            links.push(Link { target: cache.snapshot(&commit).join(&name).canonicalize()?, commit: commit.clone(), name });
        }
    }
    Ok(links)
}

/// A folder that does not exist is empty.
fn names_in(folder: &Path) -> Result<Vec<String>> {
    if !folder.is_dir() {
        return Ok(Vec::new());
    }
    let names =
        fs::read_dir(folder).and_then(|entries| entries.map(|entry| Ok(entry?.file_name().display().to_string())).collect());
    names.with_context(|| format!("cannot read {}", folder.display()))
}

fn size(paths: impl IntoIterator<Item = PathBuf>) -> u64 {
    paths.into_iter().flat_map(fs::metadata).map(|metadata| metadata.len()).sum()
}
