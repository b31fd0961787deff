//! Bytes that are written once and then read in any order. All but a few go to a temporary file.

use crate::tensor::Bytes;
use anyhow::{Context, Result};
use std::{
    fs::File,
    io::{BufRead, BufWriter, Write},
};
use tempfile::{SpooledData, SpooledTempFile};

/// A folder may have more small files than a process can map.
const IN_MEMORY: usize = 256 << 10;

pub struct Spool(BufWriter<SpooledTempFile>);

impl Spool {
    pub fn new() -> Self {
        Self(BufWriter::with_capacity(IN_MEMORY, SpooledTempFile::new(IN_MEMORY)))
    }

    /// The rest of a stream.
    pub fn of(mut stream: impl BufRead) -> Result<Self> {
        let mut spool = Self::new();
        while let bytes @ [_, ..] = stream.fill_buf()? {
            let length = bytes.len();
            spool.write(bytes)?;
            stream.consume(length);
        }
        Ok(spool)
    }

    pub fn write(&mut self, bytes: &[u8]) -> Result<()> {
        self.0.write_all(bytes).with_context(no_room)
    }

    pub fn into_bytes(self) -> Result<Bytes> {
        match self.flushed()?.into_inner() {
            SpooledData::InMemory(cursor) => Ok(cursor.into_inner().into()),
            SpooledData::OnDisk(file) => Bytes::map_unnamed(&file).with_context(no_room),
        }
    }

    pub fn into_file(self) -> Result<File> {
        self.flushed()?.into_file().with_context(no_room)
    }

    fn flushed(self) -> Result<SpooledTempFile> {
        self.0.into_inner().map_err(|error| error.into_error()).with_context(no_room)
    }
}

fn no_room() -> String {
    format!("cannot write a temporary file in {}; TMPDIR names another folder", std::env::temp_dir().display())
}
