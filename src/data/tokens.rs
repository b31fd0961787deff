//! Files of tokens: plain text, and the shards of llm.c and llama2.c.

#[cfg(test)]
mod tests;

use super::{container::Container, input::Input, spool::Spool};
use crate::{
    format::file,
    tensor::{Bytes, MappedFiles},
    text::{Tokenizer, no_tokenizer, tokenizer_files::llama2c::BOS},
};
use anyhow::{Context, Result, bail, ensure};
use std::{io::Write, ops::Range, path::Path};

/// Words in an llm.c header: a magic number, a version and the count of ids, then zeros.
const HEADER_WORDS: usize = 256;
const HEADER: usize = HEADER_WORDS * size_of::<u32>();
/// Bytes of a shard that are resident at once while it is checked.
const WINDOW: usize = 16 << 20;

/// One of llm.c's shard formats.
struct Format {
    magic: u32,
    version: u32,
    /// Bytes in an id.
    width: usize,
}

const NARROW: Format = Format { magic: 20_240_520, version: 1, width: 2 };
const WIDE: Format = Format { magic: 20_240_801, version: 7, width: 4 };

/// Token ids, all below the vocabulary's size. They stay in a shard's mapped file, or in a text's temporary one.
pub struct Tokens {
    bytes: Bytes,
    /// Bytes in an id.
    width: usize,
    largest: u32,
}

impl Tokens {
    /// Reads a shard, or tokenizes a text.
    pub(super) fn read(input: Input, tokenizer: Option<&Tokenizer>, vocab: usize) -> Result<Self> {
        let name = input.name.clone();
        let bytes = match Content::of(input, vocab)? {
            Content::Shard(shard) => return Ok(shard),
            Content::Text(bytes) => bytes,
        };
        let tokenizer = tokenizer.with_context(|| format!("{name} is text, and {}", no_tokenizer(vocab)))?;
        let mut spool = Spool::new();
        tokenizer.encode_pieces(text_pieces(&name, &bytes)?.map(Ok), |ids| spool.write(bytemuck::cast_slice(ids)))?;
        check_shard(&spool.into_bytes()?, size_of::<u32>(), vocab).context(name)
    }

    /// The number of ids.
    pub fn len(&self) -> usize {
        self.bytes.len() / self.width
    }

    /// The largest id, or 0 if there is none.
    pub fn largest(&self) -> u32 {
        self.largest
    }

    /// # Panics
    /// If `range` reaches past the end.
    pub fn get(&self, range: Range<usize>) -> impl ExactSizeIterator<Item = u32> {
        self.bytes[range.start * self.width..range.end * self.width].chunks_exact(self.width).map(read_id)
    }

    pub(super) fn mapped_files(&self) -> MappedFiles {
        self.bytes.file().cloned().unwrap_or_default()
    }

    /// A hash of the ids as they are stored. Saved runs hold it, so it must never change.
    pub fn fingerprint(&self) -> u64 {
        let mut hash = xxhash_rust::xxh3::Xxh3::new();
        windows(&self.bytes).for_each(|window| hash.update(window));
        hash.digest()
    }
}

/// The bytes, a window at a time. Each leaves resident memory once the next is asked for.
fn windows(bytes: &Bytes) -> impl Iterator<Item = &[u8]> {
    (0..).step_by(WINDOW).map_while(|start: usize| {
        bytes.slice(start.saturating_sub(WINDOW)..start.min(bytes.len())).release();
        bytes.get(start..)?.chunks(WINDOW).next()
    })
}

fn read_id(bytes: &[u8]) -> u32 {
    bytes.iter().rfold(0, |id, &byte| id << 8 | u32::from(byte))
}

/// What an input with no rows holds.
pub(super) enum Content {
    Shard(Tokens),
    Text(Bytes),
}

impl Content {
    pub fn of(input: Input, vocab: usize) -> Result<Self> {
        let (name, container) = (input.name.clone(), input.container);
        if !matches!(container, Container::Text | Container::Table) {
            bail!(
                "{name} is {}, which shadelm does not read; it reads text, JSON, CSV and Parquet, also with gzip or Zstandard",
                container.description()
            );
        }
        let bytes = input.into_bytes()?;
        if let Some(shard) = read_shard(bytes.clone(), vocab).with_context(|| name.clone())? {
            return Ok(Self::Shard(shard));
        }
        ensure!(
            !windows(&bytes).any(|window| window.contains(&0)),
            "{name} has zero bytes, so it is not UTF-8 text, nor is it a shard of ids below {vocab}; save a text as UTF-8"
        );
        Ok(Self::Text(bytes))
    }
}

/// A text file's text, a few megabytes at a time.
pub(super) fn text_pieces<'a>(name: &str, bytes: &'a Bytes) -> Result<impl Iterator<Item = String> + use<'a>> {
    Ok(file::clean_pieces(file::as_text(Path::new(name), bytes)?).inspect(|_| bytes.release()))
}

/// Reads a file that is one run of tokens.
#[cfg(test)]
pub fn read_tokens(path: &Path, tokenizer: Option<&Tokenizer>, vocab: usize) -> Result<Tokens> {
    match super::Dataset::read(path, &super::Reader::new(tokenizer, vocab, &[]))? {
        super::Dataset::Tokens(tokens) => Ok(tokens),
        super::Dataset::Examples(_) => bail!("{} has records", path.display()),
    }
}

/// Reads any kind of shard, or returns `None` if the bytes are not one.
fn read_shard(bytes: Bytes, vocab: usize) -> Result<Option<Tokens>> {
    let word = |index: usize| bytes.get(4 * index..4 * index + 4).map(read_id);
    let (bytes, width) = if let Some(format) = [NARROW, WIDE].into_iter().find(|format| word(0) == Some(format.magic)) {
        let (version, count) = word(1).zip(word(2)).context("the shard is truncated within its header")?;
        ensure!(version == format.version, "version {version} of llm.c's shards is not supported");
        let length = HEADER + count as usize * format.width;
        ensure!(bytes.len() == length, "the shard is truncated or damaged: it has {} bytes, not {length}", bytes.len());
        (bytes.slice(HEADER..length), format.width)
    } else if let Ok(shard) = check_shard(&bytes, 4, vocab) {
        // llm.c's first shards had no header.
        return Ok(Some(shard));
    } else if bytes.starts_with(&(BOS as u16).to_le_bytes()) {
        // llama2.c's shards have no header either, but they start with a BOS token.
        (bytes, 2)
    } else {
        return Ok(None);
    };
    check_shard(&bytes, width, vocab).map(Some)
}

fn check_shard(bytes: &Bytes, width: usize, vocab: usize) -> Result<Tokens> {
    ensure!(bytes.len().is_multiple_of(width), "the shard is truncated within an id");
    let mut largest = 0;
    for (window, start) in windows(bytes).zip((0..).step_by(WINDOW)) {
        // Unlike a search, a maximum is vectorised.
        largest = largest.max(match width {
            2 => window.as_chunks().0.iter().fold(0, |largest, &id| u16::from_le_bytes(id).max(largest)).into(),
            _ => window.as_chunks().0.iter().fold(0, |largest, &id| u32::from_le_bytes(id).max(largest)),
        });
        if largest as usize >= vocab {
            check_ids(window.chunks(width).map(read_id), start / width, vocab)?;
        }
    }
    Ok(Tokens { bytes: bytes.clone(), width, largest })
}

pub(super) fn check_ids(ids: impl Iterator<Item = u32>, first: usize, vocab: usize) -> Result<()> {
    match ids.zip(first..).find(|&(id, _)| id as usize >= vocab) {
        Some((id, index)) => bail!("token {index} is {id}, but the model has {vocab} tokens; is this from another tokenizer?"),
        None => Ok(()),
    }
}

/// Writes an llm.c shard, with 16-bit ids if the vocabulary allows. A failure leaves `path` as it was.
pub fn write_shard(path: &Path, ids: &[u32], vocab: usize) -> Result<()> {
    let format = if vocab <= 1 << 16 { NARROW } else { WIDE };
    file::write_atomically(path, |out| {
        check_ids(ids.iter().copied(), 0, vocab)?;
        ensure!(i32::try_from(ids.len()).is_ok(), "{} tokens are more than the {} that a shard holds", ids.len(), i32::MAX);
        let mut header = [0; HEADER_WORDS];
        header[..3].copy_from_slice(&[format.magic, format.version, ids.len() as u32]);
        out.write_all(bytemuck::cast_slice(&header))?;
        Ok(ids.iter().try_for_each(|id| out.write_all(&id.to_le_bytes()[..format.width]))?)
    })
}
