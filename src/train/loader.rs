//! The data loader: reads a run's files, splits them into training and validation data, and gives each step its sequences.

use super::{dpo::Pair, hold_out, job::Job, recipe::Recipe, record::Identity};
use crate::{
    data::{
        Dataset, Example, Reader, Source, Sources, Split,
        corpus::{Corpus, Part},
        shuffle::shuffled,
    },
    graph::Batch,
    load::Model,
    model::Checkpoint,
    tensor::MappedFiles,
    text::TokenizerSource,
};
use anyhow::{Result, bail, ensure};
use std::{
    ops::Range,
    sync::{Arc, mpsc},
};

pub struct DataLoader {
    pub train: Corpus,
    /// The validation data, which is empty if validation is off.
    pub val: Corpus,
    /// The most tokens that a sequence feeds to the model.
    pub seq: usize,
    /// How many `text` records are longer than `seq`, and are read as several sequences.
    pub divided: usize,
    pub train_files: Vec<Identity>,
    pub val_files: Vec<Identity>,
    /// The model has only the fallback byte tokenizer, and the data's ids come from another tokenizer.
    pub has_unknown_tokenizer: bool,
    /// Files that must not change during the run, since it keeps reading them.
    pub mapped: MappedFiles,
    /// What was passed over, cut or left out.
    pub notes: Vec<String>,
}

type File = (Dataset, Identity);

impl DataLoader {
    /// Reads and checks every file, and holds validation data out as a run of this format `version` does.
    pub fn read(job: &Job, ranks: usize, model: &Model, version: u32) -> Result<Self> {
        let window = job.window(model.checkpoint.config.context)?;
        let ([train, val], notes) = read_files(job, model)?;
        let files = || train.iter().chain(&val);
        let has_unknown_tokenizer = model.checkpoint.tokenizer == Some(TokenizerSource::Bytes) && has_ids_above_255(files())?;
        let seq = files().map(|(file, _)| file.longest(window)).fold(1, usize::max);
        let divided = files().map(|(file, _)| file.divided(seq)).sum();
        let mut mapped = MappedFiles::default();
        files().for_each(|(file, _)| mapped.extend(&file.mapped_files()));
        let [(mut train, train_files), (mut val, val_files)]: [(Vec<_>, Vec<_>); 2] =
            [train, val].map(|files| files.into_iter().map(|(file, identity)| (whole(file, seq), identity)).unzip());

        // Plain text must fill a step. Records may have fewer examples than a step takes.
        let sequences = job.per_step(ranks);
        let (step, only_windows) = (sequences * seq, train.iter().all(|part| matches!(part, Part::Windows { .. })));
        let check = |name: &str, targets: usize| {
            let (tokens, needed) = (targets + 1, step + 1);
            ensure!(
                tokens >= needed,
                "{name} has {tokens} tokens, and one step of {sequences} × {seq} needs {needed}; lower `Job::batch` or `Job::seq`"
            );
            Ok(())
        };
        if only_windows {
            if job.no_shuffle || train.len() == 1 {
                train.iter().zip(&train_files).try_for_each(|(part, file)| check(&file.name, part.rows()))?;
            }
            check("`Job::data`", train.iter().map(Part::rows).sum())?;
        }

        if val.is_empty() && job.val_every != Some(0) {
            val = hold_out::validation(&mut train, job, [sequences, seq], version);
        }
        if job.no_shuffle && only_windows {
            // As in llm.c, a batch never spans two files, and what is left of a file is skipped.
            windows(&mut train).for_each(|targets| targets.end -= targets.len() % step);
        }
        let [train, val] = [train, val].map(|parts| Corpus::new(parts, seq));
        Ok(Self { train, val, seq, divided, train_files, val_files, has_unknown_tokenizer, mapped, notes })
    }

    /// The indices of one rank's sequences for a step, which counts from 1. The recipe determines them, so a save records no position.
    fn step_indices(&self, recipe: &Recipe, step: usize, rank: usize) -> impl Iterator<Item = usize> + Clone {
        let (count, positions) = (self.train.len(), recipe.positions(step, self.train.len()).skip(rank).step_by(recipe.ranks));
        positions.map(move |position| if recipe.no_shuffle { position % count } else { shuffled(position, count, recipe.seed) })
    }

    fn validation_indices(&self, recipe: &Recipe, rank: usize) -> impl Iterator<Item = usize> + Clone {
        (rank..self.val.len().min(recipe.val_batches.saturating_mul(recipe.per_step()))).step_by(recipe.ranks)
    }

    pub fn step(&self, recipe: &Recipe, step: usize, rank: usize) -> impl Iterator<Item = Batch> + Clone {
        self.step_indices(recipe, step, rank).map(|index| batch(self.train.example(index)))
    }

    pub fn validation(&self, recipe: &Recipe, rank: usize) -> impl Iterator<Item = Batch> + Clone {
        self.validation_indices(recipe, rank).map(|index| batch(self.val.example(index)))
    }

    /// As [`Self::step`], for preference pairs. Each comes with its index.
    pub fn step_pairs(&self, recipe: &Recipe, step: usize, rank: usize) -> Vec<(usize, Pair)> {
        pairs(&self.train, self.step_indices(recipe, step, rank))
    }

    pub fn validation_pairs(&self, recipe: &Recipe, rank: usize) -> Vec<(usize, Pair)> {
        pairs(&self.val, self.validation_indices(recipe, rank))
    }
}

fn pairs(corpus: &Corpus, indices: impl Iterator<Item = usize>) -> Vec<(usize, Pair)> {
    indices.filter_map(|index| Some((index, [corpus.example(index), corpus.rejected(index)?].map(batch)))).collect()
}

impl Model {
    /// The settings for reading the model's examples. An answer must end within `seq` tokens, or else within the context.
    pub(crate) fn reader(&self, seq: Option<usize>) -> Reader<'_> {
        let Checkpoint { config, generation, .. } = &self.checkpoint;
        let reader = Reader::new(self.tokenizer.as_ref(), config.vocab, &generation.end_tokens);
        Reader { longest: seq.unwrap_or(config.context), context: config.context, ..reader }
    }
}

/// A trained row has a loss weight of 1, and any other of 0.
fn batch(Example { ids, trained }: Example) -> Batch {
    Batch { weights: trained[1..].iter().map(|&trained| f32::from(trained)).collect(), ..Batch::predicting(&ids) }
}

/// The training files and the validation files, and the notes on them.
fn read_files(job: &Job, model: &Model) -> Result<([Vec<File>; 2], Vec<String>)> {
    // Reading may take minutes, so every name is checked first.
    let (train, mut val) = (Sources::find(&job.data, Split::Train)?, Sources::find(&job.val, Split::Validation)?);
    if job.val.is_empty() && job.val_every != Some(0) {
        val.files = train.validation;
    }
    let (sender, notes) = mpsc::channel();
    let reader =
        Reader { settings: &job.records, keeps_pairs: true, note: &|note| drop(sender.send(note)), ..model.reader(job.seq) };
    let mut files = Dataset::read_each(&[&train.files[..], &val.files].concat(), &reader)?.into_iter();
    let mut take = |sources: &[Source]| {
        let mut taken = Vec::new();
        for (Source { name, .. }, file) in sources.iter().zip(&mut files).filter_map(|(source, file)| Some((source, file?))) {
            if let Dataset::Tokens(tokens) = &file {
                ensure!(tokens.len() >= 2, "{name} has {} tokens, and a prediction needs 2", tokens.len());
            }
            let identity = Identity::new(name, file.fingerprint());
            taken.push((file, identity));
        }
        if let ([first, ..], []) = (sources, &taken[..]) {
            bail!("{} is empty, or has no examples that fit", first.name);
        }
        Ok(taken)
    };
    let files = [take(&train.files)?, take(&val.files)?];
    Ok((files, train.notes.into_iter().chain(val.notes).chain(notes.try_iter()).collect()))
}

fn whole(file: Dataset, seq: usize) -> Part {
    match file {
        Dataset::Tokens(tokens) => Part::Windows { targets: 1..tokens.len(), tokens: Arc::new(tokens) },
        Dataset::Examples(examples) => Part::Examples { pieces: examples.pieces(seq).collect(), examples: Arc::new(examples) },
    }
}

fn windows(parts: &mut [Part]) -> impl Iterator<Item = &mut Range<usize>> {
    parts.iter_mut().filter_map(|part| if let Part::Windows { targets, .. } = part { Some(targets) } else { None })
}

/// Whether the files have ids above 255. Fails if only some of the files do.
fn has_ids_above_255<'a>(files: impl Iterator<Item = &'a File>) -> Result<bool> {
    let files =
        files.map(|(file, identity)| (if let Dataset::Tokens(tokens) = file { tokens.largest() } else { 0 }, &identity.name));
    let (bytes, others): (Vec<_>, Vec<_>) = files.partition(|&(largest, _)| largest <= u8::MAX.into());
    if let (Some((_, bytes)), Some((largest, other))) = (bytes.first(), others.first()) {
        bail!(
            "{bytes} reads as bytes, but {other} has ids up to {largest} from another tokenizer; name that one with `Options::tokenizer`"
        );
    }
    Ok(!others.is_empty())
}
