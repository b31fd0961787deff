//! Hidden files and folders that hold a write until it is whole. Neither a failure nor Ctrl-C leaves one behind.

use std::{
    fs, io,
    path::{Path, PathBuf},
    sync::{Mutex, MutexGuard, PoisonError},
};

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
        // Its writer may add a file while the folder is emptied.
        let _ = remove(path).or_else(|_| remove(path));
    }
    paths
}

fn remove(path: &Path) -> io::Result<()> {
    if path.is_dir() { fs::remove_dir_all(path) } else { fs::remove_file(path) }
}

/// Whatever is still at its path is removed when it is dropped.
pub struct Aside(PathBuf);

impl Aside {
    /// Has `make` create a file or a folder under an unused name in `folder`.
    pub fn within<T>(folder: &Path, make: impl FnMut(&Path) -> io::Result<T>) -> io::Result<(T, Self)> {
        let mut paths = unfinished();
        let (made, path) = tempfile::Builder::new().disable_cleanup(true).make_in(folder, make)?.into_parts();
        paths.push(path.to_path_buf());
        Ok((made, Self(path.to_path_buf())))
    }

    /// Creates the folder `path`.
    pub fn folder(path: PathBuf) -> io::Result<Self> {
        let mut paths = unfinished();
        fs::create_dir(&path)?;
        paths.push(path.clone());
        Ok(Self(path))
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    /// Lets `rename` move the result into place. [`abandon_writes`] waits for it.
    pub fn publish(self, rename: impl FnOnce(&Path) -> io::Result<()>) -> io::Result<()> {
        let _paths = unfinished();
        rename(&self.0)
    }
}

impl Drop for Aside {
    fn drop(&mut self) {
        let mut paths = unfinished();
        let _ = remove(&self.0);
        paths.retain(|path| *path != self.0);
    }
}
