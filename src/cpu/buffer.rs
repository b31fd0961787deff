//! Working memory that the system supplies only where it is touched.

use anyhow::{Context, Result};
use bytemuck::Pod;
use bytesize::ByteSize;
use memmap2::MmapMut;

/// Starts as zeros, and is aligned for any vector.
pub struct Buffer(MmapMut);

impl Buffer {
    pub fn new(bytes: usize) -> Result<Self> {
        let map = MmapMut::map_anon(bytes.max(1).next_multiple_of(64));
        Ok(Self(map.with_context(|| format!("cannot reserve {} of memory", ByteSize(bytes as u64)))?))
    }

    /// For memory that is read whole again and again, which then needs far fewer address translations.
    pub fn prefer_huge_pages(&self) {
        // It is only advice, and a failure changes no result.
        #[cfg(target_os = "linux")]
        let _ = self.0.advise(memmap2::Advice::HugePage);
    }

    pub fn get<T: Pod>(&self) -> &[T] {
        bytemuck::cast_slice(&self.0)
    }

    pub fn get_mut<T: Pod>(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.0)
    }
}

impl AsRef<[u8]> for Buffer {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// A bump allocator: takes `count` items off the front of `scratch`. The rest stays aligned.
pub fn carve<'a, T: Pod>(scratch: &mut &'a mut [u8], count: usize) -> &'a mut [T] {
    let (front, rest) = std::mem::take(scratch).split_at_mut(carved_bytes::<T>(count));
    *scratch = rest;
    bytemuck::cast_slice_mut(&mut front[..count * size_of::<T>()])
}

/// The bytes that [`carve`] takes.
pub fn carved_bytes<T>(count: usize) -> usize {
    (count * size_of::<T>()).next_multiple_of(64)
}
