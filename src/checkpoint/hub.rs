//! Repositories on the Hugging Face hub, kept in its standard cache.

#[cfg(test)]
mod tests;

use super::{
    READABLE, file,
    huggingface::{self, CONFIG, GENERATION, INDEX, WEIGHTS},
    location::Part,
    tokenizer::{SETTINGS, TEMPLATE, TOKENIZER},
};
use anyhow::{Context, Result, bail, ensure};
use hf_hub::{
    HFClient, HFError, HFRepositorySync, RepoTypeModel,
    progress::{DownloadEvent, ProgressEvent, ProgressHandler},
    repository::RepoTreeEntry,
};
use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use std::{
    collections::BTreeMap,
    env, fs,
    path::{Path, PathBuf},
};

/// In the order of download. The files that make a snapshot count as cached come last, so it never lacks the others.
const TOKENIZER_FILES: [&str; 3] = [SETTINGS, TEMPLATE, TOKENIZER];

/// `owner/name`, with an optional `@revision` and `:file` in either order.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Id<'a> {
    pub owner: &'a str,
    pub name: &'a str,
    pub revision: &'a str,
    pub file: Option<&'a str>,
}

impl<'a> Id<'a> {
    pub fn parse(text: &'a str) -> Option<Self> {
        let head = |text: &'a str| text.split(['@', ':']).next().unwrap_or(text);
        let after = |mark| text.split_once(mark).map(|(_, rest)| head(rest));
        let (owner, name) = head(text).split_once('/')?;
        let id = Self { owner, name, revision: after('@').unwrap_or("main"), file: after(':') };
        // Each part becomes part of a URL and of a path in the cache.
        let is_plain = |part: &str| {
            !part.trim_matches('.').is_empty() && part.chars().all(|c| c.is_ascii_alphanumeric() || "-_.+".contains(c))
        };
        let nested = [id.revision].into_iter().chain(id.file).flat_map(|path| path.split('/'));
        let marks = 1 + usize::from(text.contains('@')) + usize::from(text.contains(':'));
        (nested.chain([owner, name]).all(is_plain) && text.split(['@', ':']).count() == marks).then_some(id)
    }
}

pub(super) struct Hub {
    pub cache: PathBuf,
    /// By default, `HF_ENDPOINT` or the public hub.
    pub endpoint: Option<String>,
    pub offline: bool,
}

impl Hub {
    pub fn from_env() -> Self {
        let is_on = |value: String| ["1", "on", "yes", "true"].contains(&value.to_lowercase().as_str());
        Self { cache: hf_hub::resolve_cache_dir(), endpoint: None, offline: env::var("HF_HUB_OFFLINE").is_ok_and(is_on) }
    }

    /// The cached folder, or the file if `id` names one. The network is used only for what the cache lacks.
    pub fn fetch(&self, id: &Id, part: Part) -> Result<PathBuf> {
        let repo = format!("{}/{}", id.owner, id.name);
        let root = self.cache.join(format!("models--{}--{}", id.owner, id.name));
        let commit = fs::read_to_string(root.join("refs").join(id.revision)).unwrap_or_else(|_| id.revision.into());
        let snapshot = root.join("snapshots").join(commit.trim());
        let has = |name: &str| snapshot.join(name).exists();
        let usable = match (id.file, part) {
            (Some(file), _) => has(file),
            (None, Part::Tokenizer) => has(TOKENIZER),
            (None, Part::Model) => {
                has(CONFIG) && huggingface::weight_files(&snapshot).is_ok_and(|all| all.iter().all(|f| has(f)))
            }
        };
        // Another program may have cached the weights alone.
        let whole = usable && (id.file.is_some() || has(TOKENIZER) || absence_mark(&snapshot, TOKENIZER).exists());
        let snapshot = if whole || usable && self.offline {
            snapshot
        } else {
            ensure!(
                !self.offline,
                "{repo} is no path here and is not in the cache ({}), and HF_HUB_OFFLINE is set",
                self.cache.display()
            );
            match self.download(id, part) {
                Ok(snapshot) => snapshot,
                Err(_) if usable => snapshot,
                Err(error) => return Err(explain(error, &repo)),
            }
        };
        Ok(id.file.map_or(snapshot.clone(), |file| snapshot.join(file)))
    }

    /// Returns the snapshot's folder.
    fn download(&self, id: &Id, part: Part) -> Result<PathBuf> {
        let mut client = HFClient::builder().cache_dir(&self.cache).retry_max_attempts(3);
        if let Some(endpoint) = &self.endpoint {
            client = client.endpoint(endpoint);
        }
        let mut remote = Remote::list(client.build_sync()?.model(id.owner, id.name), id)?;
        if let Some(file) = id.file {
            return remote.get(file);
        }
        let ggufs: Vec<_> = remote.sizes.keys().filter(|name| name.ends_with(".gguf")).map(String::as_str).collect();
        let has_weights = remote.has(CONFIG) && (remote.has(WEIGHTS) || remote.has(INDEX));
        if !ggufs.is_empty() && !if part == Part::Model { has_weights } else { remote.has(TOKENIZER) } {
            bail!("pick one of its files, as {}/{}:FILE, from: {}", id.owner, id.name, ggufs.join(", "));
        }
        if part == Part::Tokenizer {
            ensure!(remote.has(TOKENIZER), "it has no {TOKENIZER}");
            return remote.get_any(&TOKENIZER_FILES)?.context("it has no tokenizer");
        }
        if !has_weights {
            let files: Vec<_> = remote.sizes.keys().map(String::as_str).collect();
            bail!("{READABLE}; one file is named as owner/name:file, and it holds: {}", files.join(", "));
        }
        let snapshot = remote.get(CONFIG)?;
        remote.get_any(&[GENERATION])?;
        // A model that cannot run is refused before its weights are fetched.
        huggingface::read_settings(&snapshot)?;
        remote.get_any(&TOKENIZER_FILES)?;
        if !remote.has(TOKENIZER) {
            let mark = absence_mark(&snapshot, TOKENIZER);
            fs::create_dir_all(file::folder_of(&mark)).and_then(|()| fs::write(&mark, ""))?;
        }
        remote.get(if remote.has(WEIGHTS) { WEIGHTS } else { INDEX })?;
        for shard in huggingface::weight_files(&snapshot)? {
            remote.get(&shard)?;
        }
        Ok(snapshot)
    }
}

/// Where the cache notes that a commit has no such file.
fn absence_mark(snapshot: &Path, name: &str) -> PathBuf {
    file::folder_of(snapshot).with_file_name(".no_exist").join(snapshot.file_name().unwrap_or_default()).join(name)
}

/// One revision of a repository on the hub.
struct Remote {
    repo: HFRepositorySync<RepoTypeModel>,
    /// A commit once the first file has come, so that all files are of the same one.
    revision: String,
    sizes: BTreeMap<String, u64>,
}

impl Remote {
    fn list(repo: HFRepositorySync<RepoTypeModel>, id: &Id) -> Result<Self> {
        let nested = id.file.is_some_and(|file| file.contains('/'));
        let entries = repo.list_tree().revision(id.revision.to_owned()).recursive(nested).send()?;
        let sizes = entries.into_iter().filter_map(|entry| match entry {
            RepoTreeEntry::File { path, size, .. } => Some((path, size)),
            _ => None,
        });
        Ok(Self { repo, revision: id.revision.into(), sizes: sizes.collect() })
    }

    fn has(&self, name: &str) -> bool {
        self.sizes.contains_key(name)
    }

    /// Downloads a file unless it is cached, and returns the snapshot's folder.
    fn get(&mut self, name: &str) -> Result<PathBuf> {
        let size = *self.sizes.get(name).with_context(|| format!("it has no file {name}"))?;
        let style = ProgressStyle::with_template("{msg} {wide_bar} {bytes}/{total_bytes} {bytes_per_sec} {eta}")?;
        let bar = ProgressBar::new(size).with_style(style).with_message(name.to_owned()).with_finish(ProgressFinish::AndClear);
        let path = self.repo.download_file().filename(name).revision(self.revision.clone()).progress(Bar(bar)).send()?;

        // The client caches whatever a server answers, be it an error page or a body that ends early.
        let found = fs::metadata(&path)?.len();
        if found != size {
            let blob = fs::canonicalize(&path)?;
            fs::remove_file(&path)?;
            // Where the cache has no links, the blob was that same file.
            if blob.exists() {
                fs::remove_file(blob)?;
            }
            bail!("{name} came with {found} bytes instead of {size}; try again");
        }
        let snapshot = path.ancestors().nth(name.split('/').count()).context("the file is outside the cache")?;
        self.revision = snapshot.file_name().unwrap_or_default().to_string_lossy().into();
        Ok(snapshot.into())
    }

    /// As [`Self::get`], for those of `names` that exist.
    fn get_any(&mut self, names: &[&str]) -> Result<Option<PathBuf>> {
        names.iter().try_fold(None, |snapshot, name| if self.has(name) { self.get(name).map(Some) } else { Ok(snapshot) })
    }
}

/// Draws only on a terminal.
struct Bar(ProgressBar);

impl ProgressHandler for Bar {
    fn on_progress(&self, event: &ProgressEvent) {
        let done = match event {
            ProgressEvent::Download(DownloadEvent::AggregateProgress { bytes_completed, .. }) => *bytes_completed,
            ProgressEvent::Download(DownloadEvent::Progress { files }) => files.iter().map(|file| file.bytes_completed).sum(),
            _ => return,
        };
        self.0.set_position(done.max(self.0.position()));
    }
}

/// Adds what to try. The name may also be a mistyped path, such as llama2.c's `out/model.bin`.
fn explain(error: anyhow::Error, repo: &str) -> anyhow::Error {
    // To a stranger, the hub gives the same answer for a private repository and for one that does not exist.
    const DENIED: &str = "; check the spelling, and if it is gated or private, get access on its page and set HF_TOKEN";
    const ABSENT: &str = "; check the spelling of the name and of any @revision";
    let hint = match error.downcast_ref() {
        Some(HFError::AuthRequired { .. } | HFError::Forbidden { .. }) => DENIED,
        Some(HFError::RepoNotFound { .. } | HFError::RevisionNotFound { .. }) => ABSENT,
        Some(HFError::Http { context }) => match context.status.as_u16() {
            401 | 403 => DENIED,
            404 => ABSENT,
            _ => "",
        },
        Some(HFError::Request { .. }) => "; check the network, and HF_ENDPOINT if it is set",
        Some(HFError::CacheLockTimeout { .. }) => "; another program is downloading it",
        _ => "",
    };
    error.context(format!("cannot get {repo} from the Hugging Face hub, and no such path exists here{hint}"))
}
