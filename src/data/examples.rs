//! The examples of a file of records, which are tokenized once and kept in a temporary file.

#[cfg(test)]
pub(super) mod tests;

use super::{
    encoder::{Encoded, Encoder, Kind, Reader},
    example::Example,
    input::Input,
    record::Record,
    rows,
    spool::Spool,
    tally::Tally,
};
use crate::{tensor::Bytes, text::no_tokenizer};
use anyhow::{Context, Result};
use std::ops::Range;
use xxhash_rust::xxh3::Xxh3;

/// The bit of a stored id that holds its loss mask.
const TRAINED: u32 = 1 << 31;
/// The bit that marks the first id of a pair's rejected example.
const REJECTED: u32 = 1 << 30;

/// An example's range in the stored tokens, or a pair's.
pub(super) struct Entry {
    tokens: Range<usize>,
    /// How many tokens its longest example feeds to the model.
    pub rows: usize,
    pub kind: Kind,
}

/// A file's examples. Their tokens are in a mapped temporary file, and only their ranges stay in memory.
pub struct Examples {
    words: Bytes,
    pub(super) entries: Vec<Entry>,
    /// A hash of the ids, their loss masks and the examples' lengths.
    pub(super) fingerprint: u64,
}

/// Stores examples one after another.
pub(super) struct Writer {
    spool: Spool,
    entries: Vec<Entry>,
    hash: Xxh3,
}

/// The stored form of one entry.
pub(super) struct Words {
    words: Vec<u32>,
    rows: usize,
    kind: Kind,
}

impl Words {
    /// `examples` is one example, or the two of a pair.
    pub fn of(examples: &[Example], kind: Kind) -> Self {
        let mut words = Vec::with_capacity(examples.iter().map(|example| example.ids.len()).sum());
        for Example { ids, trained } in examples {
            words.extend(ids.iter().zip(trained).map(|(id, &trained)| id | (u32::from(trained) * TRAINED)));
        }
        if let [chosen, _] = examples {
            words[chosen.ids.len()] |= REJECTED;
        }
        Self { words, rows: examples.iter().map(Example::rows).fold(0, usize::max), kind }
    }
}

impl Writer {
    pub fn new() -> Self {
        Self { spool: Spool::new(), entries: Vec::new(), hash: Xxh3::new() }
    }

    pub fn push(&mut self, Words { words, rows, kind }: Words) -> Result<()> {
        self.hash.update(bytemuck::cast_slice(&words));
        self.hash.update(&(words.len() as u64).to_le_bytes());
        let start = self.entries.last().map_or(0, |entry| entry.tokens.end);
        self.entries.push(Entry { tokens: start..start + words.len(), rows, kind });
        self.spool.write(bytemuck::cast_slice(&words))
    }

    /// Copies the examples of another file.
    pub fn append(&mut self, other: &Examples) -> Result<()> {
        let words =
            |entry: &Entry| Words { words: other.words(entry.tokens.clone()).collect(), rows: entry.rows, kind: entry.kind };
        other.entries.iter().try_for_each(|entry| self.push(words(entry)))
    }

    pub fn finish(self) -> Result<Examples> {
        Ok(Examples { words: self.spool.into_bytes()?, entries: self.entries, fingerprint: self.hash.digest() })
    }
}

impl Examples {
    /// Tokenizes every record. Fails on the first bad record, and names its place.
    pub(super) fn read(input: Input, reader: &Reader, tally: &mut Tally) -> Result<Self> {
        let name = input.name.clone();
        let tokenizer = reader.tokenizer.with_context(|| format!("{name} is text, and {}", no_tokenizer(reader.vocab)))?;
        let (encoder, mut writer) = (Encoder::new(tokenizer, reader), Writer::new());
        let encode = |fields| {
            let (record, left_out) = Record::parse(&fields, reader.settings)?;
            let Encoded { examples, kind, too_long } = encoder.encode(&record)?;
            let entries =
                Vec::from_iter(examples.chunks(if kind == Kind::Pair { 2 } else { 1 }).map(|entry| Words::of(entry, kind)));
            Ok((
                entries,
                too_long,
                left_out,
                matches!(record, Record::Pair(_) | Record::TextPair(_)),
                reader.settings.found_in(&fields),
            ))
        };
        rows::for_each(input, reader.settings, encode, |place, (entries, too_long, left_out, is_pair, found)| {
            tally.add_found(&found);
            tally.add_record(is_pair, left_out);
            too_long.inspect(|&rows| tally.add_too_long(|| format!("{name}, {place}"), rows, !entries.is_empty()));
            entries.into_iter().try_for_each(|entry| writer.push(entry))
        })?;
        writer.finish()
    }

    /// The range of each sequence or pair. A text that would feed more than `seq` tokens becomes several, which overlap by one token.
    pub fn pieces(&self, seq: usize) -> impl Iterator<Item = Range<usize>> {
        self.entries.iter().flat_map(move |&Entry { tokens: Range { start, end }, kind, .. }| {
            let max = if kind == Kind::Text { seq.min(end) } else { end };
            (start..end - 1).step_by(max).map(move |start| start..end.min(start + max + 1))
        })
    }

    /// A piece's example. Of a pair, that is the chosen one.
    ///
    /// # Panics
    /// If `piece` reaches past the last of [`Self::pieces`].
    pub fn get(&self, piece: Range<usize>) -> Example {
        let mark = |(index, word): (usize, u32)| (word & !(TRAINED | REJECTED), index > 0 && word & TRAINED != 0);
        let (ids, trained) =
            self.words(piece).enumerate().take_while(|&(index, word)| index == 0 || word & REJECTED == 0).map(mark).unzip();
        Example { ids, trained }
    }

    /// The rejected example of a piece that is a pair.
    pub fn rejected(&self, piece: Range<usize>) -> Option<Example> {
        let chosen = self.words(piece.clone()).position(|word| word & REJECTED != 0)?;
        Some(self.get(piece.start + chosen..piece.end))
    }

    /// Counts the tokens that the loss falls on, and releases the mapped pages as it goes.
    pub fn count_trained(&self, pieces: &[Range<usize>]) -> usize {
        let count = |piece: &Range<usize>| self.words(piece.start + 1..piece.end).filter(|word| word & TRAINED != 0).count();
        pieces.chunks(1 << 12).map(|pieces| pieces.iter().map(count).sum::<usize>()).inspect(|_| self.words.release()).sum()
    }

    /// Whether the records are preference pairs. A file that mixes them with others is refused.
    pub fn are_pairs(&self) -> bool {
        self.entries.first().is_some_and(|entry| entry.kind == Kind::Pair)
    }

    fn words(&self, tokens: Range<usize>) -> impl Iterator<Item = u32> {
        self.words.as_chunks().0[tokens].iter().map(|&bytes| u32::from_ne_bytes(bytes))
    }
}
