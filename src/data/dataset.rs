//! Reads files of training or evaluation data, of whichever kind they are.

use super::{
    encoder::{Kind, Reader},
    example::Example,
    examples::{Examples, Words, Writer},
    input::Input,
    source::{Source, Sources, Split},
    tally::Tally,
    tokens::Tokens,
};
use crate::tensor::MappedFiles;
use anyhow::{Result, bail};
use std::path::Path;

/// One file of data.
pub enum Dataset {
    /// Plain text, or a shard.
    Tokens(Tokens),
    /// Records.
    Examples(Examples),
}

impl Dataset {
    /// Reads all that a name stands for, or its test split if it has one. Among several files, a text is one record.
    pub fn read(name: &Path, reader: &Reader) -> Result<Self> {
        let Sources { files, notes, .. } = Sources::find(&[name.into()], Split::Test)?;
        notes.into_iter().for_each(reader.note);
        let mut files = Vec::from_iter(Self::read_each(&files, reader)?.into_iter().flatten());
        if files.len() < 2 {
            let Some(file) = files.pop() else { bail!("{} is empty, or has no examples that fit", name.display()) };
            return Ok(file);
        }
        let mut writer = Writer::new();
        for file in files {
            match file {
                Self::Examples(examples) => writer.append(&examples)?,
                Self::Tokens(tokens) => {
                    writer.push(Words::of(&[Example::of_text(&Vec::from_iter(tokens.get(0..tokens.len())))], Kind::Text))?
                }
            }
        }
        writer.finish().map(Self::Examples)
    }

    /// Reads and checks each source, whose kind is found from its name and content. One with no examples gives `None`.
    pub fn read_each(sources: &[Source], reader: &Reader) -> Result<Vec<Option<Self>>> {
        let mut tally = Tally::default();
        let read = |source: &Source| {
            let file = match Input::open(source)? {
                None => None,
                Some(input) if input.has_rows() => Some(Examples::read(input, reader, &mut tally)?)
                    .filter(|examples| !examples.entries.is_empty())
                    .map(Self::Examples),
                Some(input) => {
                    tally.add_record(false, Vec::new());
                    Some(Tokens::read(input, reader.tokenizer, reader.vocab)?).filter(|tokens| tokens.len() > 0).map(Self::Tokens)
                }
            };
            if file.is_none() {
                tally.add_empty(&source.name);
            }
            Ok(file)
        };
        let files = sources.iter().map(read).collect::<Result<_>>()?;
        tally.report(reader).map(|()| files)
    }

    /// The files that must not change while the data is in use. Only a shard stays mapped; any other file is read once.
    pub fn mapped_files(&self) -> MappedFiles {
        if let Self::Tokens(tokens) = self { tokens.mapped_files() } else { MappedFiles::default() }
    }

    /// The most tokens that a sequence feeds to the model, if text is read in windows of `window` and answers whole.
    pub fn longest(&self, window: usize) -> usize {
        let Self::Examples(examples) = self else { return window };
        let rows =
            examples.entries.iter().map(|entry| if entry.kind == Kind::Text { entry.rows.min(window) } else { entry.rows });
        rows.fold(0, usize::max)
    }

    /// How many records take more than one sequence of `seq` tokens.
    pub fn divided(&self, seq: usize) -> usize {
        let Self::Examples(examples) = self else { return 0 };
        examples.entries.iter().filter(|entry| entry.rows > seq).count()
    }

    /// A hash of the tokens. Saved runs hold it, so it must never change.
    pub fn fingerprint(&self) -> u64 {
        match self {
            Self::Tokens(tokens) => tokens.fingerprint(),
            Self::Examples(examples) => examples.fingerprint,
        }
    }
}
