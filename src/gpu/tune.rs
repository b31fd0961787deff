//! Decides which variants a device gets: each is tried once, and the verdict is kept in the user's cache folder.
//! So is the tiling that a sweep has found.

use super::{Adapter, Device, Kernels, Tiling, Variant, Variants, trial::Trial};
use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{Seek, Write},
    path::{Path, PathBuf},
    sync::Mutex,
};

/// A variant that rounds must be this much faster to be worth it. One that does not only saves work.
const MARGIN: f64 = 1.05;

/// How a variant did on a device.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Right, and used by default.
    Faster,
    /// Right, but no gain.
    Slower,
    /// It disagreed with the kernels that it would replace.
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

#[derive(Default, Serialize, Deserialize)]
struct Findings {
    #[serde(flatten)]
    verdicts: BTreeMap<String, Verdict>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tiling: Option<Tiling>,
}

/// The verdicts for one device and driver.
pub struct Tuning {
    adapter: Adapter,
    found: Findings,
    /// Locked, so that another process waits for a trial and does not take it for a crash.
    /// Without a cache folder, every start tries the variants again.
    file: Option<File>,
}

impl Tuning {
    /// Reads what is saved, and holds a lock on it until dropped. Opening the same GPU waits for that lock.
    pub fn open(adapter: &Adapter) -> Self {
        Self::open_in(adapter, Self::folder().as_deref())
    }

    /// Where verdicts are kept.
    fn folder() -> Option<PathBuf> {
        Some(dirs::cache_dir()?.join("shadelm"))
    }

    /// Waits for a trial in progress and holds off the next. A process that ends during one has crashed, as far as
    /// the next one can tell, so call this before an early exit.
    pub fn pause() -> impl Sized {
        static TRIAL: Mutex<()> = Mutex::new(());
        TRIAL.lock()
    }

    pub(super) fn open_in(adapter: &Adapter, folder: Option<&Path>) -> Self {
        let identity = format!("{} {} {}", env!("CARGO_PKG_VERSION"), adapter.name(), adapter.driver());
        let name: String = identity.chars().map(|c| if c.is_ascii_alphanumeric() { c } else { '-' }).take(200).collect();
        let file = folder.and_then(|folder| {
            fs::create_dir_all(folder).ok()?;
            let file =
                File::options().read(true).write(true).create(true).truncate(false).open(folder.join(name + ".json")).ok()?;
            file.lock().ok().map(|()| file)
        });
        let found = file.as_ref().and_then(|file| serde_json::from_reader(file).ok()).unwrap_or_default();
        Self { adapter: adapter.clone(), found, file }
    }

    /// Has every variant tried again, and drops what a sweep found.
    pub fn forget(&mut self) {
        self.found = Findings::default();
    }

    /// What a sweep found, if there has been one.
    pub fn swept(&self) -> Option<Tiling> {
        self.found.tiling.and_then(|tiling| tiling.check().ok())
    }

    /// The tiling to run with.
    pub fn tiling(&self) -> Tiling {
        self.swept().unwrap_or_else(|| Tiling::for_adapter(&self.adapter))
    }

    /// Makes a sweep's winners the device's defaults.
    pub fn keep(&mut self, winners: &Variants, tiling: Tiling) -> Result<()> {
        for (variant, _) in self.verdicts()?.into_iter().filter(|(_, verdict)| verdict.is_right()) {
            let verdict = if winners.contains(&variant) { Verdict::Faster } else { Verdict::Slower };
            self.found.verdicts.insert(variant.name().to_owned(), verdict);
        }
        self.found.tiling = Some(tiling.check()?);
        self.save().with_context(|| format!("cannot save the winners in {}", Self::folder().unwrap_or_default().display()))
    }

    /// The verdict on each variant that the adapter has the features for. Those without one are tried now.
    pub fn verdicts(&mut self) -> Result<Vec<(Variant, Verdict)>> {
        self.verdicts_with(Device::open)
    }

    /// The variants to run with.
    pub(crate) fn choose(&mut self, kernels: &Kernels) -> Result<Variants> {
        let Kernels::Only(wanted) = kernels else {
            return Ok(self
                .verdicts()?
                .into_iter()
                .filter(|(_, verdict)| *verdict == Verdict::Faster)
                .map(|(variant, _)| variant)
                .collect());
        };
        for variant in wanted {
            let (name, device) = (variant.name(), self.adapter.name());
            let found = self.verdicts()?.into_iter().find(|(tried, _)| tried == variant);
            let (_, verdict) = found.with_context(|| format!("{device} lacks the features for `{name}` kernels"))?;
            ensure!(
                verdict.is_right(),
                "`{name}` kernels failed their check on {device} ({verdict:?}); `shadelm devices --retune` tries them again",
            );
        }
        Ok(wanted.clone())
    }

    pub(super) fn verdicts_with(
        &mut self,
        open: impl Fn(&Adapter, &Variants) -> Result<Device>,
    ) -> Result<Vec<(Variant, Verdict)>> {
        let (mut verdicts, mut winners) = (Vec::new(), Variants::new());
        for variant in self.adapter.variants() {
            let candidates: Variants = winners.iter().copied().chain([variant]).collect();
            if !self.found.verdicts.contains_key(variant.name()) {
                // A device for each trial, since a failure spoils it.
                let without = Trial::run(&open(&self.adapter, &winners)?, &winners, variant)?;
                let _trial = Self::pause();
                // If the driver takes the process down, this is the verdict that stays.
                self.record(variant, Some(Verdict::Crashed));
                if let Ok(device) = open(&self.adapter, &candidates) {
                    match Trial::run(&device, &candidates, variant) {
                        Ok(with) => self.record(variant, Some(judge(variant, &with, &without))),
                        Err(_) if device.check().is_err() => {}
                        // The device is well, so the cause lies elsewhere, as when another program has its memory.
                        Err(error) => {
                            self.record(variant, None);
                            return Err(error);
                        }
                    }
                }
            }
            let verdict = self.found.verdicts[variant.name()];
            if verdict == Verdict::Faster {
                winners = candidates;
            }
            verdicts.push((variant, verdict));
        }
        Ok(verdicts)
    }

    fn record(&mut self, variant: Variant, verdict: Option<Verdict>) {
        self.found.verdicts.remove(variant.name());
        self.found.verdicts.extend(verdict.map(|verdict| (variant.name().to_owned(), verdict)));
        // A verdict that cannot be saved is only found again.
        let _ = self.save();
    }

    fn save(&self) -> Result<()> {
        let mut file = self.file.as_ref().context("the folder cannot be written")?;
        file.set_len(0)?;
        file.rewind()?;
        Ok(writeln!(file, "{}", serde_json::json!(self.found))?)
    }
}

fn judge(variant: Variant, with: &Trial, without: &Trial) -> Verdict {
    let needed = if variant.rounds() { MARGIN } else { 0.0 };
    match without.time.div_duration_f64(with.time) {
        _ if !with.agrees_with(without) => Verdict::Wrong,
        speedup if speedup >= needed => Verdict::Faster,
        _ => Verdict::Slower,
    }
}
