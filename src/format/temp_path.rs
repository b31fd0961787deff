//! Hidden files and folders that hold a write until it is whole. Neither a failure nor Ctrl-C leaves one behind,
//! and one that a kill leaves is removed by the next write beside it.

use std::{
    fs::{self, File},
    io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

const PREFIX: &str = ".shadelm-tmp-";
/// Far longer than a writer takes to lock what it has just made.
const GRACE: Duration = Duration::from_secs(10);

static UNFINISHED: Mutex<Vec<PathBuf>> = Mutex::new(Vec::new());

fn unfinished() -> MutexGuard<'static, Vec<PathBuf>> {
    UNFINISHED.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Removes what every unfinished write has made so far, for a process that is about to exit.
///
/// No write begins or ends until the guard is dropped.
#[must_use]
pub fn abandon_writes() -> impl Sized {
    let paths = unfinished();
    for path in paths.iter() {
        // A folder's writer may add a file while the folder is emptied.
        let _ = remove(path).or_else(|_| remove(path));
    }
    paths
}

fn remove(path: &Path) -> io::Result<()> {
    if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

/// `None` if another process has the lock. It is also `None` on Windows, where a lock would keep out the writer itself.
fn lock(path: &Path) -> Option<File> {
    cfg!(unix).then(|| File::open(path).ok()).flatten().filter(|file| file.try_lock().is_ok())
}

/// Removes what killed processes have left in `folder`. A writer that is alive holds a lock.
fn sweep(folder: &Path) {
    let entries = fs::read_dir(folder).into_iter().flatten().flatten();
    for entry in entries.filter(|entry| entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())) {
        let age = entry.metadata().and_then(|metadata| metadata.modified()).ok().and_then(|time| time.elapsed().ok());
        if age > Some(GRACE) && lock(&entry.path()).is_some() {
            let _ = remove(&entry.path());
        }
    }
}

/// Whatever is still at its path is removed when it is dropped.
pub struct TempPath {
    path: PathBuf,
    _lock: Option<File>,
}

impl TempPath {
    /// Has `make` create a file or a folder under an unused name in `folder`.
    pub fn within<T>(folder: &Path, make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(T, Self)> {
        let mut paths = unfinished();
        sweep(folder);
        let (made, path) = tempfile::Builder::new().prefix(PREFIX).disable_cleanup(true).make_in(folder, make)?.into_parts();
        paths.push(path.to_path_buf());
        Ok((made, Self { _lock: lock(&path), path: path.to_path_buf() }))
    }

    /// Creates the folder `path`.
    pub fn folder(path: PathBuf) -> io::Result<Self> {
        let mut paths = unfinished();
        fs::create_dir(&path)?;
        paths.push(path.clone());
        Ok(Self { path, _lock: None })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// Lets `rename` move the result into place. [`abandon_writes`] waits for it.
    pub fn publish(self, rename: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let _paths = unfinished();
        rename(&self.path)
    }
}

impl Drop for TempPath {
    fn drop(&mut self) {
        let mut paths = unfinished();
        let _ = remove(&self.path);
        paths.retain(|path| *path != self.path);
    }
}

#[cfg(all(test, unix))]
mod tests {
    use super::*;

    #[test]
    fn a_write_removes_what_a_killed_one_left_and_nothing_else() {
        let folder = tempfile::tempdir().unwrap();
        let begin = || TempPath::within(folder.path(), |path| fs::create_dir(path)).unwrap().1;
        let (alive, [killed, other]) = (begin(), [&format!("{PREFIX}a"), ".tmp-b"].map(|name| folder.path().join(name)));
        for path in [alive.path(), &killed, &other] {
            fs::create_dir_all(path.join("inside")).unwrap();
            File::open(path).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
        }
        begin();
        assert_eq!([alive.path(), &killed, &other].map(Path::exists), [true, false, true]);
    }
}
