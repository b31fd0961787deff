//! Shared, read-only bytes: part of a mapped file, or of a vector.

use super::MappedFiles;
use anyhow::{Context, Result};
use memmap2::Mmap;
use std::{
    fs::File,
    ops::{Deref, Range},
    path::Path,
    sync::Arc,
};

/// Cloning and slicing copy nothing. The bytes may have any alignment.
#[derive(Clone)]
pub struct Bytes {
    owner: Arc<Owner>,
    range: Range<usize>,
}

enum Owner {
    Map(Mmap, MappedFiles),
    Shared(Arc<dyn AsRef<[u8]> + Send + Sync>),
}

impl Bytes {
    /// Maps a whole file. `MappedFiles::check` tells whether it has changed since.
    pub fn map(path: &Path) -> Result<Self> {
        let map = |file: File| Self::map_file(&file, MappedFiles::register(std::path::absolute(path)?, &file.metadata()?));
        File::open(path).and_then(map).with_context(|| format!("cannot read {}", path.display()))
    }

    /// Maps a temporary file that has no name, so that nobody else can change it. It may be closed afterwards.
    pub(crate) fn map_unnamed(file: &File) -> std::io::Result<Self> {
        Self::map_file(file, MappedFiles::default())
    }

    #[expect(unsafe_code)]
    fn map_file(file: &File, origin: MappedFiles) -> std::io::Result<Self> {
        // SAFETY: the map is only read. Nothing can keep others from writing to the file, so readers check `origin` afterwards.
        let map = unsafe { Mmap::map(file) }?;
        Ok(Self { range: 0..map.len(), owner: Arc::new(Owner::Map(map, origin)) })
    }

    /// All the bytes of an owner that others also hold.
    pub(crate) fn shared(owner: Arc<dyn AsRef<[u8]> + Send + Sync>) -> Self {
        Self { range: 0..(*owner).as_ref().len(), owner: Arc::new(Owner::Shared(owner)) }
    }

    pub(crate) fn file(&self) -> Option<&MappedFiles> {
        if let Owner::Map(_, file) = &*self.owner { Some(file) } else { None }
    }

    /// A part that keeps the whole alive.
    ///
    /// # Panics
    /// If `range` reaches past the end.
    pub fn slice(&self, range: Range<usize>) -> Self {
        let length = self[range.clone()].len();
        let start = self.range.start + range.start;
        Self { owner: self.owner.clone(), range: start..start + length }
    }

    /// Takes mapped pages out of resident memory. They come back from the file if they are read again.
    #[cfg_attr(unix, expect(unsafe_code))]
    pub fn release(&self) {
        #[cfg(unix)]
        if let Owner::Map(map, _) = &*self.owner {
            // SAFETY: the map is shared and read-only, so a dropped page reads the same afterwards.
            // It is only advice, and a failure changes no result.
            let _ = unsafe { map.unchecked_advise_range(memmap2::UncheckedAdvice::DontNeed, self.range.start, self.len()) };
        }
    }
}

impl From<Vec<u8>> for Bytes {
    fn from(bytes: Vec<u8>) -> Self {
        Self::shared(Arc::new(bytes))
    }
}

impl Deref for Bytes {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match &*self.owner {
            Owner::Map(map, _) => &map[self.range.clone()],
            Owner::Shared(bytes) => &(**bytes).as_ref()[self.range.clone()],
        }
    }
}
