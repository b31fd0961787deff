//! Finds the commit that a revision stands for, on the hub or in the cache, and gives its files.

use super::{
    cache::{self, Cache},
    download::{self, Download},
    http::{Client, Failure, note},
    id::{self, Id},
    settings::Hub,
};
use anyhow::{Context, Result, bail, ensure};
use serde::Deserialize;
use std::{collections::BTreeSet, path::PathBuf};

impl Hub {
    /// Calls `select` to ask for the files that it needs from the revision, and returns the path that it gives.
    ///
    /// If the hub answers, a branch means its newest commit. Otherwise it means the commit that was cached last.
    pub fn fetch(&self, id: &Id, select: impl Fn(&Snapshot) -> Result<PathBuf>) -> Result<PathBuf> {
        let (repo, cache) = (id.repo.as_str(), Cache::new(&self.cache, &id.repo));
        let old = cache.commit_of(&id.revision);
        let cached = old
            .clone()
            .context("nothing of it has been downloaded")
            .and_then(|commit| select(&Snapshot { repo, files: cache.files(&commit)?, commit, cache: &cache, client: None }));
        if self.offline {
            return cached.with_context(|| format!("HF_HUB_OFFLINE is set, and {repo} is not whole in {}", self.cache.display()));
        }
        let fall_back = |error: anyhow::Error, path| {
            note(format_args!("using the cached {repo}, since its newest commit cannot be had: {error:#}"));
            Ok(path)
        };

        let client = Client::new(self);
        let (Listing { sha: commit, siblings }, cached) = match (list(&client, id, cached.is_ok()), cached) {
            (Ok(listing), cached) => (listing, cached),
            (Err(error), Ok(path)) => return fall_back(error, path),
            (Err(error), Err(_)) => return Err(explain(error, id)),
        };
        let files = siblings.into_iter().map(|file| file.rfilename).collect();
        let snapshot = Snapshot { repo, commit, files, cache: &cache, client: Some(&client) };
        match (select(&snapshot), cached) {
            // The branch moves only now, so that an interrupted update leaves the old commit in use.
            (Ok(path), _) => cache.set_commit(&id.revision, &snapshot.commit).map(|()| path),
            // Only an older commit is a fallback, since this one is now known to lack a file.
            (Err(error), Ok(path)) if old != Some(snapshot.commit) => fall_back(error, path),
            (Err(error), _) => Err(error),
        }
    }
}

/// One commit of a repository.
pub struct Snapshot<'a> {
    repo: &'a str,
    commit: String,
    files: BTreeSet<String>,
    cache: &'a Cache,
    /// The connection to the hub, or `None` if `files` lists only the cached files.
    client: Option<&'a Client<'a>>,
}

impl Snapshot<'_> {
    /// The cache folder of this commit's files.
    pub fn folder(&self) -> PathBuf {
        self.cache.snapshot(&self.commit)
    }

    /// The files' paths in the repository, in sorted order.
    pub fn files(&self) -> impl Iterator<Item = &str> {
        self.files.iter().map(String::as_str)
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains(name)
    }

    /// Downloads a file unless it is cached.
    pub fn get(&self, name: &str) -> Result<PathBuf> {
        self.get_checked(name, None)
    }

    /// As [`Self::get`]. The download stops early if `check` refuses the file's first bytes.
    pub fn get_checked(&self, name: &str, check: Option<download::HeaderCheck>) -> Result<PathBuf> {
        let (repo, path) = (self.repo, self.folder().join(name));
        ensure!(self.has(name), "{repo} has no file {name}");
        ensure!(id::is_plain_path(name), "{repo} has a file named {name:?}; a name may hold only letters, digits and `-_.+`");
        if let Some(client) = self.client.filter(|_| !path.exists()) {
            let url = client.url(&format!("{repo}/resolve/{}/{name}", self.commit));
            let result = Download::prepare(client, &url, name).and_then(|download| download.to(self.cache, &path, check));
            result.map_err(|error| match error.downcast_ref() {
                Some(Failure::Status { code: 401 | 403, .. }) => {
                    error.context(format!("access to {repo} is denied; {GET_ACCESS}"))
                }
                Some(Failure::Status { .. } | Failure::Network(_)) => {
                    error.context(format!("the download of {repo}:{name} failed; run the command again to resume it"))
                }
                None => error.context(format!("{repo}:{name}")),
            })?;
        }
        Ok(path)
    }
}

#[derive(Deserialize)]
struct Listing {
    sha: String,
    siblings: Vec<Sibling>,
}

#[derive(Deserialize)]
struct Sibling {
    rfilename: String,
}

/// Asks for the commit that a revision stands for, and its files. If a commit is cached, the hub gets only one short try.
fn list(client: &Client, id: &Id, is_cached: bool) -> Result<Listing> {
    let url = client.url(&format!("api/{}/revision/{}", id::with_kind(&id.repo), id.revision.replace('/', "%2F")));
    let body = if is_cached { client.read_briefly(&url) } else { client.read(&url) }?;
    match serde_json::from_slice::<Listing>(&body) {
        Ok(listing) if cache::is_hash(&listing.sha, cache::SHA1_DIGITS) => Ok(listing),
        _ => bail!("the answer is no list of a repository's files"),
    }
}

const GET_ACCESS: &str =
    "if it is gated or private, get access on its page, then set HF_TOKEN or renew the login with `hf auth login`";

/// Adds advice to a failed listing. The name may also be a mistyped path, such as llama2.c's `out/model.bin`.
fn explain(error: anyhow::Error, Id { repo, revision, .. }: &Id) -> anyhow::Error {
    let revision = if revision == "main" { String::new() } else { format!("@{revision}") };
    let kind = if id::is_data_set(repo) { "data set" } else { "model" };
    let absent = format!("{repo}{revision} is neither a path here nor a {kind} on the Hugging Face hub; check the spelling");
    let message = match error.downcast_ref() {
        // To a stranger, the hub gives the same answer for a private repository and for one that does not exist.
        Some(Failure::Status { code: 401 | 403, .. }) => format!("{absent}, and {GET_ACCESS}"),
        Some(Failure::Status { code: 404, .. }) => absent,
        Some(Failure::Status { .. }) => format!("the Hugging Face hub does not serve {repo} now; try again later"),
        _ => {
            format!("the Hugging Face hub cannot be reached for {repo}, which is no path here; check the network and HF_ENDPOINT")
        }
    };
    error.context(message)
}
