//! Reads a file's fields in order, and never past its end.

use crate::tensor::{Bytes, DType, Tensor};
use anyhow::{Result, ensure};
use bytemuck::Pod;
use std::fmt;

/// The error for a field that goes past the end of the file.
#[derive(Debug)]
pub struct Truncated {
    size: usize,
    start: usize,
    length: usize,
}

impl fmt::Display for Truncated {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { size, start, length } = self;
        write!(f, "the file is truncated or damaged: it has {size} bytes, and should have {length} more after byte {start}")
    }
}

impl std::error::Error for Truncated {}

pub struct Cursor<'a> {
    file: &'a Bytes,
    /// The next byte to read.
    pub at: usize,
}

impl<'a> Cursor<'a> {
    pub fn new(file: &'a Bytes) -> Self {
        Self { file, at: 0 }
    }

    pub fn left(&self) -> usize {
        self.file.len().saturating_sub(self.at)
    }

    pub fn take(&mut self, length: usize) -> Result<&'a [u8]> {
        let (start, size) = (self.at, self.file.len());
        ensure!(start <= size && length <= size - start, Truncated { size, start, length });
        self.at += length;
        Ok(&self.file[start..self.at])
    }

    pub fn read<T: Pod>(&mut self) -> Result<T> {
        self.take(size_of::<T>()).map(bytemuck::pod_read_unaligned)
    }

    /// As [`Self::take`], for bytes that keep the file open.
    pub fn share(&mut self, length: usize) -> Result<Bytes> {
        self.take(length)?;
        Ok(self.file.slice(self.at - length..self.at))
    }

    pub fn tensor(&mut self, rows: usize, cols: usize, dtype: DType) -> Result<Tensor> {
        Tensor::new(rows, cols, dtype, self.share(rows.saturating_mul(dtype.row_bytes(cols)))?)
    }

    /// Fails if anything is left.
    pub fn finish(self) -> Result<()> {
        ensure!(self.left() == 0, "the file is damaged: it has {} bytes, and its header asks for {}", self.file.len(), self.at);
        Ok(())
    }
}
