//! JSON Lines files: examples that are tokenized once, and kept in a temporary file.

#[cfg(test)]
mod tests;

use super::{
    example::Example,
    record::{Encoder, Reader},
};
use crate::{tensor::Bytes, text::no_tokenizer};
use anyhow::{Context, Result, ensure};
use rayon::prelude::*;
use std::{
    fs::File,
    io::{BufRead, BufReader, BufWriter, Read, Write},
    ops::Range,
    path::Path,
};
use xxhash_rust::xxh3::Xxh3;

/// The most bytes in one line.
const MAX_LINE: usize = 16 << 20;
/// Bytes of text that are in memory at once, to be shared among the cores.
const CHUNK: usize = 4 << 20;
/// The bit of a stored id that holds its loss mask.
const TRAINED: u32 = 1 << 31;

/// An example's range in the stored tokens.
pub(super) struct Entry {
    tokens: Range<usize>,
    /// Whether it is a `text` record. Such a record can be read in pieces, while an answer must stay with its prompt.
    pub is_text: bool,
}

impl Entry {
    /// How many tokens the example feeds to the model: all but the last.
    pub fn rows(&self) -> usize {
        self.tokens.len() - 1
    }
}

/// A file's examples. Their tokens are in a mapped temporary file, and only their ranges stay in memory.
pub struct Examples {
    words: Bytes,
    pub(super) entries: Vec<Entry>,
    /// A hash of the ids, their loss masks and the examples' lengths.
    pub(super) fingerprint: u64,
}

impl Examples {
    /// Tokenizes every record. Fails on the first bad record, and names its line.
    pub fn read(path: &Path, reader: &Reader) -> Result<Self> {
        let tokenizer =
            reader.tokenizer.with_context(|| format!("{} is text, and {}", path.display(), no_tokenizer(reader.vocab)))?;
        let encoder = Encoder::new(tokenizer, reader);
        let no_room = || {
            format!(
                "cannot keep the tokens of {} in {}; TMPDIR names another folder",
                path.display(),
                std::env::temp_dir().display()
            )
        };
        let file = tempfile::tempfile().with_context(no_room)?;
        let (mut out, mut hash, mut entries) = (BufWriter::new(&file), Xxh3::new(), Vec::<Entry>::new());

        let mut lines = lines(path)?.peekable();
        while lines.peek().is_some() {
            let (mut chunk, mut bytes) = (Vec::new(), 0);
            while let Some(line) = lines.next_if(|_| bytes < CHUNK).transpose()? {
                bytes += line.1.len();
                chunk.push(line);
            }
            let records: Vec<_> = chunk.par_iter().map(|(_, line)| encoder.encode(line)).collect();
            for (&(line, _), record) in chunk.iter().zip(records) {
                let (examples, is_text) = record.with_context(|| format!("{}, line {line}", path.display()))?;
                for Example { ids, trained } in examples {
                    let words = Vec::from_iter(ids.iter().zip(trained).map(|(id, trained)| id | (u32::from(trained) * TRAINED)));
                    out.write_all(bytemuck::cast_slice(&words)).with_context(no_room)?;
                    hash.update(bytemuck::cast_slice(&words));
                    hash.update(&(words.len() as u64).to_le_bytes());
                    let start = entries.last().map_or(0, |entry| entry.tokens.end);
                    entries.push(Entry { tokens: start..start + words.len(), is_text });
                }
            }
        }
        ensure!(!entries.is_empty(), "{} has no examples", path.display());
        out.flush().with_context(no_room)?;
        Ok(Self { words: Bytes::map_unnamed(&file).with_context(no_room)?, entries, fingerprint: hash.digest() })
    }

    /// The range of each sequence. A text that would feed more than `seq` tokens becomes several, which overlap by one token.
    pub fn pieces(&self, seq: usize) -> impl Iterator<Item = Range<usize>> {
        self.entries.iter().flat_map(move |&Entry { tokens: Range { start, end }, is_text }| {
            let max = if is_text { seq.min(end) } else { end };
            (start..end - 1).step_by(max).map(move |start| start..end.min(start + max + 1))
        })
    }

    /// # Panics
    /// If `piece` reaches past the last of [`Self::pieces`].
    pub fn get(&self, piece: Range<usize>) -> Example {
        let mark = |(index, word): (usize, u32)| (word & !TRAINED, index > 0 && word & TRAINED != 0);
        let (ids, trained) = self.words(piece).enumerate().map(mark).unzip();
        Example { ids, trained }
    }

    /// Counts the tokens that the loss falls on, and releases the mapped pages as it goes.
    pub fn count_trained(&self, pieces: &[Range<usize>]) -> usize {
        let count = |piece: &Range<usize>| self.words(piece.start + 1..piece.end).filter(|word| word & TRAINED != 0).count();
        pieces.chunks(1 << 12).map(|pieces| pieces.iter().map(count).sum::<usize>()).inspect(|_| self.words.release()).sum()
    }

    /// Whether the loss falls on every token, so that nothing is lost without the loss masks.
    pub fn are_all_text(&self) -> bool {
        self.entries.iter().all(|entry| entry.is_text)
    }

    fn words(&self, tokens: Range<usize>) -> impl Iterator<Item = u32> {
        self.words.as_chunks().0[tokens].iter().map(|&bytes| u32::from_ne_bytes(bytes))
    }
}

/// The lines that are not blank, each with its number. Files that were joined may have a byte order mark on any line.
fn lines(path: &Path) -> Result<impl Iterator<Item = Result<(usize, Vec<u8>)>>> {
    let unreadable = move || format!("cannot read {}", path.display());
    let mut file = BufReader::with_capacity(CHUNK, File::open(path).with_context(unreadable)?);
    // In a file with no LF, a CR ends each line.
    let start = file.fill_buf().with_context(unreadable)?;
    let end = if start.contains(&b'\n') || !start.windows(2).any(|pair| pair[0] == b'\r') { b'\n' } else { b'\r' };
    let mut read = move |number: usize| {
        let mut line = Vec::new();
        let length = file.by_ref().take(MAX_LINE as u64 + 1).read_until(end, &mut line).with_context(unreadable)?;
        ensure!(length <= MAX_LINE, "{}, line {number}: it is longer than the limit of {} MiB", path.display(), MAX_LINE >> 20);
        let text = line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii();
        Ok((length > 0).then(|| (number, text.to_vec())))
    };
    Ok((1..).map_while(move |number| read(number).transpose()).filter(|line| !matches!(line, Ok((_, text)) if text.is_empty())))
}
