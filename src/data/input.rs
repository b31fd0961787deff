//! Opens a source: unpacks it as it is read, and finds what it holds from its first bytes.

use super::{container::Container, source::Source, spool::Spool};
use crate::{format::file, tensor::Bytes};
use anyhow::{Context, Result};
use std::{
    fs::File,
    io::{self, BufRead, BufReader, Cursor, Read},
    path::PathBuf,
};

const BUFFER: usize = 256 << 10;
pub const BOM: &[u8] = "\u{feff}".as_bytes();

pub struct Input {
    pub name: String,
    pub container: Container,
    /// The first bytes, up to [`Container::HEAD`].
    pub head: Vec<u8>,
    rest: Box<dyn Read + Send>,
    /// The file and its map, if it is a regular file that is not compressed.
    file: Option<(PathBuf, Bytes)>,
}

impl Input {
    /// `None` if the source has nothing but white space.
    pub fn open(source: &Source) -> Result<Option<Self>> {
        let (name, path) = (&source.name, source.path.clone().unwrap_or_default());
        let unreadable = || format!("cannot read {name}");
        let stream: Box<dyn Read + Send> = match source.path {
            Some(_) => Box::new(File::open(&path).with_context(unreadable)?),
            None => Box::new(io::stdin()),
        };
        let start = |mut rest: Box<dyn Read + Send>, path: &std::path::Path| {
            let mut head = Vec::new();
            rest.by_ref().take(Container::HEAD as u64).read_to_end(&mut head).with_context(unreadable)?;
            anyhow::Ok(Self { name: name.clone(), container: Container::of(path, &head), head, rest, file: None })
        };
        let mut input = start(stream, &path)?;
        let unpacked =
            if path.extension().is_some_and(|ending| ["gz", "zst", "zstd"].iter().any(|own| ending.eq_ignore_ascii_case(own))) {
                path.with_extension("")
            } else {
                path.clone()
            };
        match input.container {
            Container::Gzip => input = start(Box::new(flate2::bufread::MultiGzDecoder::new(input.into_stream())), &unpacked)?,
            Container::Zstd => input = start(Box::new(zstd::Decoder::with_buffer(input.into_stream())?), &unpacked)?,
            _ if !source.is_stream() && !input.head.is_empty() => input.file = Some((path.clone(), file::map(&path)?)),
            _ => {}
        }
        let is_blank =
            input.head.len() < Container::HEAD && input.head.strip_prefix(BOM).unwrap_or(&input.head).trim_ascii().is_empty();
        Ok((!is_blank).then_some(input))
    }

    /// Whether it has rows. A shard may look like a table by chance, but only a shard has zero bytes.
    pub fn has_rows(&self) -> bool {
        matches!(self.container, Container::Json | Container::Parquet)
            || self.container == Container::Table && !self.head.contains(&0)
    }

    pub fn into_stream(self) -> impl BufRead + Send {
        BufReader::with_capacity(BUFFER, Cursor::new(self.head).chain(self.rest))
    }

    /// As [`Self::into_stream`], without a byte order mark.
    pub fn into_text_stream(mut self) -> impl BufRead + Send {
        if self.head.starts_with(BOM) {
            self.head.drain(..BOM.len());
        }
        self.into_stream()
    }

    /// The byte that ends a line. In a file with no LF, that is CR.
    pub fn line_end(&self) -> u8 {
        if self.head.contains(&b'\n') || !self.head.windows(2).any(|pair| pair[0] == b'\r') { b'\n' } else { b'\r' }
    }

    pub fn into_bytes(self) -> Result<Bytes> {
        if let Some((_, bytes)) = self.file { Ok(bytes) } else { self.into_spool()?.into_bytes() }
    }

    pub fn into_file(self) -> Result<File> {
        if let Some((path, _)) = self.file { Ok(File::open(path)?) } else { self.into_spool()?.into_file() }
    }

    fn into_spool(self) -> Result<Spool> {
        let name = self.name.clone();
        Spool::of(self.into_stream()).with_context(|| format!("cannot read {name}"))
    }
}
