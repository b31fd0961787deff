//! The output folder, whose files change all together or not at all.
//!
//! A save is written into `.saving`, and counts from the moment that is renamed `.saved`. Its files then move into place.
//! After a crash, a `.saving` is deleted and a `.saved` finishes moving.

use super::{metrics::METRICS, record::RECORD};
use crate::checkpoint::aside::Aside;
use anyhow::{Context, Result, bail, ensure};
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

const SAVING: &str = ".saving";
const SAVED: &str = ".saved";

/// Fails unless `folder` is new, empty, or a run to be resumed. It changes nothing.
pub fn check(folder: &Path, resume: bool) -> Result<()> {
    let name = folder.display();
    if folder.join(RECORD).exists() || folder.join(SAVED).join(RECORD).exists() {
        ensure!(resume, "{name} already holds a run; go on with it with --resume, or name another --out");
    } else if folder.exists() {
        // A run that ends before its first step leaves these.
        let is_leftover = |path: &PathBuf| {
            path.ends_with(SAVING) || path.ends_with(METRICS) && path.metadata().is_ok_and(|metadata| metadata.len() == 0)
        };
        let files = list(folder).with_context(|| format!("cannot use {name} as a folder"))?;
        if let Some(file) = files.iter().find(|path| !is_leftover(path)) {
            bail!("{name} is not empty and holds no run to resume (it has {}); name another --out", file.display());
        }
    }
    Ok(())
}

/// Finishes or undoes a save that was cut short.
pub fn recover(folder: &Path) -> io::Result<()> {
    let (saving, saved) = (folder.join(SAVING), folder.join(SAVED));
    if saving.exists() {
        fs::remove_dir_all(saving)?;
    }
    if saved.exists() {
        // The weights make the folder a model, so what they need comes before them.
        let mut files = list(&saved)?;
        files.sort_by_key(|file| file.extension().is_some_and(|extension| extension == "safetensors"));
        for file in files {
            fs::rename(&file, folder.join(file.file_name().unwrap_or_default()))?;
        }
        sync(folder)?;
        fs::remove_dir(saved)?;
    }
    Ok(())
}

/// `write` puts synced files in the empty folder that it is given. They replace those in `folder` unless it fails.
pub fn commit(folder: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let saving = Aside::folder(folder.join(SAVING))?;
    write(saving.path())?;
    sync(saving.path())?;
    saving.publish(|saving| fs::rename(saving, folder.join(SAVED)))?;
    sync(folder)?;
    Ok(recover(folder)?)
}

fn list(folder: &Path) -> io::Result<Vec<PathBuf>> {
    fs::read_dir(folder)?.map(|entry| Ok(entry?.path())).collect()
}

/// Makes a folder's renames outlast a power cut. Only Unix opens a folder as a file.
fn sync(folder: &Path) -> io::Result<()> {
    if cfg!(unix) { File::open(folder)?.sync_all() } else { Ok(()) }
}
