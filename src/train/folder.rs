//! The output folder, whose files change all together or not at all.
//!
//! A save is written into `.saving`, and is committed by renaming that to `.saved`. Its files then move into place.
//! After a crash, a `.saving` is deleted and a `.saved` finishes moving.

use super::{
    metrics::METRICS,
    record::{RECORD, Record},
    tensorboard::EVENTS,
};
use crate::format::temp_path::TempPath;
use anyhow::{Context, Result, bail, ensure};
use bytesize::ByteSize;
use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
};

/// The folder within a run's that holds the weights with the lowest validation loss. It is saved in the same way.
pub const BEST: &str = "best";
const SAVING: &str = ".saving";
const SAVED: &str = ".saved";

/// Fails unless `folder` is new, empty, a run to be resumed, or a run with no save to lose. The check changes nothing.
pub fn check(folder: &Path, resume: bool) -> Result<()> {
    let name = folder.display();
    let record = last_record(folder)?;
    if record.as_ref().is_some_and(|record| has_weights(folder, record)) {
        ensure!(resume, "{name} already holds a run; go on with it with `Job::resume`, or name another `Job::out`");
    } else if folder.exists() && !(resume && record.is_some()) {
        let is_leftover = |path: &PathBuf| match record {
            Some(_) => [SAVING, SAVED, METRICS, EVENTS, RECORD].iter().any(|own| path.ends_with(own)),
            None => {
                path.ends_with(SAVING) || path.ends_with(METRICS) && path.metadata().is_ok_and(|metadata| metadata.len() == 0)
            }
        };
        let files = list(folder).with_context(|| format!("cannot use {name} as a folder"))?;
        if let Some(file) = files.iter().find(|path| !is_leftover(path)) {
            bail!("{name} is not empty and holds no run to resume (it has {}); name another `Job::out`", file.display());
        }
    }
    Ok(())
}

/// Whether the run of `record` has saved anything that another run would destroy.
pub fn has_weights(folder: &Path, record: &Record) -> bool {
    record.step > 0 || folder.join(BEST).exists()
}

/// The record of the last save, even if its files have not moved into place.
pub fn last_record(folder: &Path) -> Result<Option<Record>> {
    Record::read(&folder.join(SAVED)).transpose().or_else(|| Record::read(folder).transpose()).transpose()
}

/// The bytes that can still be written to `folder`. Some network file systems do not say, or report a size of 0.
pub fn free_space(folder: &Path) -> Option<u64> {
    fs4::statvfs(folder).ok().filter(|stats| stats.total_space() > 0).map(|stats| stats.available_space())
}

/// Fails unless a save of `size` bytes fits in `free` bytes, beside the `best` weights. With `twice`, the next save must fit too.
pub fn check_room(folder: &Path, free: u64, [size, best]: [u64; 2], twice: bool) -> Result<()> {
    let needed = best + if twice { 2 * size } else { size };
    let less = if twice && best + size <= free { ", or save only once with `Job::save_every = 0`" } else { "" };
    ensure!(
        needed <= free,
        "the disk of {} has {} free, and saving needs {}; free some room or name another `Job::out`{less}",
        folder.display(),
        ByteSize(free),
        ByteSize(needed),
    );
    Ok(())
}

/// Finishes or undoes a save that was cut short.
pub fn recover(folder: &Path) -> io::Result<()> {
    let (saving, saved) = (folder.join(SAVING), folder.join(SAVED));
    if saving.exists() {
        fs::remove_dir_all(saving)?;
    }
    if saved.exists() {
        // The weights make the folder a model, so they move after its config and tokenizer. The record moves last.
        let mut files = list(&saved)?;
        files.sort_by_key(|file| (file.ends_with(RECORD), file.extension().is_some_and(|ending| ending == "safetensors")));
        for file in files {
            fs::rename(&file, folder.join(file.file_name().unwrap_or_default()))?;
        }
        sync(folder)?;
        fs::remove_dir(saved)?;
    }
    Ok(())
}

/// `write` puts synced files in the empty folder that it is given. If it succeeds, they replace the files in `folder`.
pub fn commit(folder: &Path, write: impl FnOnce(&Path) -> Result<()>) -> Result<()> {
    let saving = TempPath::folder(folder.join(SAVING))?;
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
