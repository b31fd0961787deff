//! What has been learned about a GPU, kept in the user's cache folder: which kernels are right there, and which are fast.

use super::{Adapter, Kernels, Tiling, Variant, Variants};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{Seek, Write},
    path::{Path, PathBuf},
    sync::Mutex,
};
use xxhash_rust::xxh3::xxh3_64;

/// A process can also be killed from outside, so only this many deaths during the same work are blamed on that work.
const MAX_DEATHS: u32 = 2;

/// How a variant did on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Right, and used by default.
    Faster,
    /// Right, but no gain.
    Slower,
    /// It disagreed with the CPU.
    Wrong,
    /// It did not compile, lost the device or ended the process.
    Crashed,
}

impl Verdict {
    /// Whether `--kernels` may name it.
    pub fn is_right(self) -> bool {
        matches!(self, Self::Faster | Self::Slower)
    }
}

/// Why some kernels failed a check.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Failure {
    pub verdict: Verdict,
    pub reason: String,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(super) struct Findings {
    verdicts: BTreeMap<String, Verdict>,
    /// There is none until the first-use trial has finished.
    tiling: Option<Tiling>,
    /// Whether `shadelm tune` has had its say on the verdicts and the tiling.
    tuned: bool,
    /// The comparisons with the CPU, by what each covered. One that passed has no failure.
    checks: BTreeMap<String, Option<Failure>>,
    /// The times that a process began some work on the GPU and never came back from it.
    deaths: BTreeMap<String, u32>,
}

/// The findings for one GPU, driver, operating system and version of the kernels.
pub struct Tuning {
    adapter: Adapter,
    found: Findings,
    /// Locked, so that another process waits for a trial and does not take it for a crash.
    /// Without a cache folder, every start finds everything again.
    file: Option<File>,
}

impl Tuning {
    /// Reads what is saved, and holds a lock on it until dropped. Opening the same GPU or loading on it waits for that lock.
    pub fn open(adapter: &Adapter) -> Self {
        Self::open_in(adapter, Self::folder().as_deref())
    }

    fn folder() -> Option<PathBuf> {
        Some(dirs::cache_dir()?.join("shadelm"))
    }

    /// Waits for a trial in progress and holds off the next. A process that ends during one has crashed, as far as
    /// the next one can tell, so call this before an early exit.
    pub fn pause() -> impl Sized {
        static TRIAL: Mutex<()> = Mutex::new(());
        TRIAL.lock()
    }

    pub(crate) fn open_in(adapter: &Adapter, folder: Option<&Path>) -> Self {
        // Metal has no driver version, and its shader compiler comes with the system.
        let system = sysinfo::System::os_version().unwrap_or_default();
        let versions = [env!("CARGO_PKG_VERSION"), env!("SHADELM_KERNELS_HASH"), &adapter.driver(), &system].join(" ");
        let name: String = adapter.name().chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).take(200).collect();
        let file = folder.and_then(|folder| {
            fs::create_dir_all(folder).ok()?;
            let path = folder.join(format!("{name}{:016x}.json", xxh3_64(versions.as_bytes())));
            let file = File::options().read(true).write(true).create(true).truncate(false).open(path).ok()?;
            file.lock().ok().map(|()| file)
        });
        let found = file.as_ref().and_then(|file| serde_json::from_str::<Findings>(&std::io::read_to_string(file).ok()?).ok());
        let found = found.filter(|found| found.tiling.is_none_or(|tiling| tiling.check().is_ok()));
        let found = found.or_else(|| adapter.unsaved.lock().ok()?.clone()).unwrap_or_default();
        Self { adapter: adapter.clone(), found, file }
    }

    pub(crate) fn adapter(&self) -> &Adapter {
        &self.adapter
    }

    /// Has everything checked and timed again, and drops what a sweep found.
    pub fn forget(&mut self) {
        self.found = Findings::default();
    }

    /// What a sweep found, if there has been one.
    pub fn swept(&self) -> Option<Tiling> {
        self.found.tiling.filter(|_| self.found.tuned)
    }

    /// The tiling to run with.
    pub fn tiling(&self) -> Tiling {
        self.found.tiling.unwrap_or_else(|| Tiling::for_adapter(&self.adapter))
    }

    /// The verdict on each variant that the adapter has the features for. There are none before the first-use trial.
    pub fn verdicts(&self) -> Vec<(Variant, Verdict)> {
        self.adapter
            .variants()
            .into_iter()
            .filter_map(|variant| Some((variant, *self.found.verdicts.get(variant.name())?)))
            .collect()
    }

    /// Whether the first-use trial has covered every variant that the adapter has.
    pub(crate) fn has_verdicts(&self) -> bool {
        self.found.tiling.is_some() && self.verdicts().len() == self.adapter.variants().len()
    }

    pub(crate) fn set_verdicts(&mut self, verdicts: &[(Variant, Verdict)], tiling: Tiling) {
        self.found.verdicts = verdicts.iter().map(|(variant, verdict)| (variant.name().to_owned(), *verdict)).collect();
        self.found.tiling = Some(tiling);
        self.save_if_possible();
    }

    /// Makes a sweep's winners the device's defaults.
    pub fn keep(&mut self, winners: &Variants, tiling: Tiling) -> Result<()> {
        for (variant, _) in self.verdicts().into_iter().filter(|(_, verdict)| verdict.is_right()) {
            let verdict = if winners.contains(&variant) { Verdict::Faster } else { Verdict::Slower };
            self.found.verdicts.insert(variant.name().to_owned(), verdict);
        }
        (self.found.tiling, self.found.tuned) = (Some(tiling.check()?), true);
        self.save().with_context(|| format!("cannot save the winners in {}", Self::folder().unwrap_or_default().display()))
    }

    /// The variants to run with.
    pub(crate) fn choose(&self, kernels: &Kernels) -> Result<Variants> {
        let verdicts = BTreeMap::from_iter(self.verdicts());
        let Kernels::Only(wanted) = kernels else {
            return Ok(verdicts
                .into_iter()
                .filter(|(_, verdict)| *verdict == Verdict::Faster)
                .map(|(variant, _)| variant)
                .collect());
        };
        for variant in wanted {
            let (name, device) = (variant.name(), self.adapter.name());
            let verdict = verdicts.get(variant).with_context(|| format!("{device} lacks the features for `{name}` kernels"))?;
            ensure!(
                verdict.is_right(),
                "`{name}` kernels failed their check on {device} ({verdict:?}); `shadelm devices --retune` tries them again",
            );
        }
        Ok(wanted.clone())
    }

    /// How a check ended, if it has run.
    pub(crate) fn check(&self, name: &str) -> Option<Option<Failure>> {
        self.found.checks.get(name).cloned()
    }

    pub(crate) fn set_check(&mut self, name: String, failure: Option<Failure>) {
        self.found.checks.insert(name, failure);
        self.save_if_possible();
    }

    /// Has the checks that failed run again.
    pub(crate) fn forget_failures(&mut self) {
        self.found.checks.retain(|_, failure| failure.is_none());
        self.save_if_possible();
    }

    /// Runs `work`, unless the driver has taken earlier processes down with it.
    pub(crate) fn guard<T>(&mut self, name: &str, work: impl FnOnce() -> T) -> Result<T, Failure> {
        let deaths = self.found.deaths.get(name).copied().unwrap_or(0);
        if deaths >= MAX_DEATHS {
            return Err(Failure { verdict: Verdict::Crashed, reason: format!("the process ended {deaths} times during {name}") });
        }
        let _trial = Self::pause();
        self.found.deaths.insert(name.to_owned(), deaths + 1);
        self.save_if_possible();
        let result = work();
        self.found.deaths.remove(name);
        self.save_if_possible();
        Ok(result)
    }

    /// What cannot be saved stays with the adapter, so that this process does not find it twice.
    fn save_if_possible(&self) {
        if self.save().is_err()
            && let Ok(mut unsaved) = self.adapter.unsaved.lock()
        {
            // Work that another thread has begun is no death.
            *unsaved = Some(Findings { deaths: BTreeMap::new(), ..self.found.clone() });
        }
    }

    fn save(&self) -> Result<()> {
        let mut file = self.file.as_ref().context("the folder cannot be written")?;
        file.set_len(0)?;
        file.rewind()?;
        Ok(file.write_all(&serde_json::to_vec_pretty(&self.found)?)?)
    }
}
