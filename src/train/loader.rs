//! The data loader: reads a run's files, splits them into training and validation data, and gives each step its sequences.

use super::{
    job::{Job, Recipe},
    record::Identity,
};
use crate::{
    data::{
        Dataset, Example, Reader,
        corpus::{Corpus, Part},
        shuffle::shuffled,
    },
    graph::Batch,
    load::Model,
    model::Checkpoint,
    tensor::MappedFiles,
    text::TokenizerSource,
};
use anyhow::{Context, Result, bail, ensure};
use std::{
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

/// With no validation data, at most one token or example in this many is held out.
const HELD_OUT: usize = 20;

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
    pub is_foreign: bool,
    /// Files that must not change during the run, since it keeps reading them.
    pub mapped: MappedFiles,
}

type File = (Dataset, Identity);

impl DataLoader {
    /// Reads and checks every file.
    pub fn read(job: &Job, ranks: usize, model: &Model) -> Result<Self> {
        let (window, reader) = (job.window(model.checkpoint.config.context)?, model.reader(job.seq));
        // Reading may take minutes, so every name is checked first.
        let [train, val] =
            [&job.data, &job.val].map(|patterns| patterns.iter().map(|pattern| expand(pattern)).collect::<Result<Vec<_>>>());
        let (train, val) = (train?.concat(), val?.concat());
        let (train, val) = (read_files(&train, &reader)?, read_files(&val, &reader)?);
        let files = || train.iter().chain(&val);
        let is_foreign = model.checkpoint.tokenizer == Some(TokenizerSource::Bytes) && is_past_bytes(files())?;
        let seq = files().map(|(file, _)| file.longest(window)).fold(1, usize::max);
        let divided = files().map(|(file, _)| file.divided(seq)).sum();
        let mut mapped = MappedFiles::default();
        files().for_each(|(file, _)| mapped.extend(&file.mapped_files()));
        let [(mut train, train_files), (mut val, val_files)]: [(Vec<_>, Vec<_>); 2] =
            [train, val].map(|files| files.into_iter().map(|(file, identity)| (whole(file, seq), identity)).unzip());

        // Plain text must fill a step. JSON Lines may have fewer examples than a step takes.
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
            val.extend(if only_windows {
                hold_out_tokens(&mut train, job, step)
            } else {
                hold_out_examples(&mut train, job.val_batches.saturating_mul(sequences))
            });
        }
        if job.no_shuffle && only_windows {
            // As in llm.c, a batch never spans two files, and what is left of a file is skipped.
            windows(&mut train).for_each(|targets| targets.end -= targets.len() % step);
        }
        let [train, val] = [train, val].map(|parts| Corpus::new(parts, seq));
        Ok(Self { train, val, seq, divided, train_files, val_files, is_foreign, mapped })
    }

    /// One rank's sequences for a step, which counts from 1. The recipe determines them, so a save records no position.
    pub fn step(&self, recipe: &Recipe, step: usize, rank: usize) -> impl Iterator<Item = Batch> + Clone {
        let (count, positions) = (self.train.len(), recipe.positions(step, self.train.len()).skip(rank).step_by(recipe.ranks));
        positions
            .map(move |position| if recipe.no_shuffle { position % count } else { shuffled(position, count, recipe.seed) })
            .map(|index| batch(self.train.example(index)))
    }

    pub fn validation(&self, recipe: &Recipe, rank: usize) -> impl Iterator<Item = Batch> + Clone {
        let max = recipe.val_batches.saturating_mul(recipe.per_step());
        (rank..self.val.len().min(max)).step_by(recipe.ranks).map(|index| batch(self.val.example(index)))
    }
}

impl Model {
    /// The settings for reading the model's examples. An answer must end within `seq` tokens, or else within the context.
    pub(crate) fn reader(&self, seq: Option<usize>) -> Reader<'_> {
        let Checkpoint { config, generation, .. } = &self.checkpoint;
        let (longest, hint) = match seq {
            Some(seq) => (seq, "; raise `Job::seq`, or leave it out to fit the longest example"),
            None => (config.context, ", which is the model's context; shorten it or leave it out"),
        };
        Reader { tokenizer: self.tokenizer.as_ref(), vocab: config.vocab, end_tokens: &generation.end_tokens, longest, hint }
    }
}

/// A trained row has a loss weight of 1, and any other of 0.
fn batch(Example { ids, trained }: Example) -> Batch {
    Batch { weights: trained[1..].iter().map(|&trained| f32::from(trained)).collect(), ..Batch::predicting(&ids) }
}

fn read_files(paths: &[PathBuf], reader: &Reader) -> Result<Vec<File>> {
    let read = |path: &PathBuf| {
        let file = Dataset::read(path, reader)?;
        if let Dataset::Tokens(tokens) = &file {
            ensure!(tokens.len() >= 2, "{} has {} tokens, and a prediction needs 2", path.display(), tokens.len());
        }
        let identity = Identity::new(path.display(), file.fingerprint());
        Ok((file, identity))
    };
    paths.iter().map(read).collect()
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
fn is_past_bytes<'a>(files: impl Iterator<Item = &'a File>) -> Result<bool> {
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

/// The file of that name if it exists, or else the pattern's matches in the order of their names.
fn expand(pattern: &Path) -> Result<Vec<PathBuf>> {
    if pattern.exists() {
        return Ok(vec![pattern.into()]);
    }
    let pattern = pattern.to_string_lossy();
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    let matches = glob::glob_with(&pattern, options).with_context(|| format!("{pattern}: no such file"))?;
    let paths = matches.collect::<Result<Vec<_>, _>>()?;
    ensure!(!paths.is_empty(), "{pattern}: no such file");
    Ok(paths)
}

/// Holds out the end of the longest file. At least `step` tokens remain, and so does all that one unshuffled epoch would read.
fn hold_out_tokens(parts: &mut [Part], job: &Job, step: usize) -> Option<Part> {
    let longest = (0..parts.len()).max_by_key(|&index| parts[index].rows())?;
    let (total, length) = (parts.iter().map(Part::rows).sum::<usize>(), parts[longest].rows());
    let spare = if job.no_shuffle {
        let steps_in = |parts: &[Part]| parts.iter().map(|part| part.rows() / step).sum::<usize>();
        let one_pass = job.steps.filter(|&steps| steps <= steps_in(parts)).unwrap_or(0);
        length.saturating_sub(one_pass.saturating_sub(steps_in(&parts[..longest])).max(1) * step)
    } else {
        (total - step).min(length / 2)
    };
    let held = spare.min(total / HELD_OUT).min(job.val_batches.saturating_mul(step));
    let Part::Windows { tokens, targets } = &mut parts[longest] else { return None };
    targets.end -= held;
    (held > 0).then(|| Part::Windows { tokens: tokens.clone(), targets: targets.end..targets.end + held })
}

/// Holds out evenly spaced examples of the largest file, since the examples at its end may all be of one kind.
fn hold_out_examples(parts: &mut [Part], max: usize) -> Option<Part> {
    let files = parts
        .iter_mut()
        .filter_map(|part| if let Part::Examples { examples, pieces } = part { Some((examples, pieces)) } else { None });
    let (examples, pieces) = files.max_by_key(|(_, pieces)| pieces.len())?;
    let count = (pieces.len() / HELD_OUT).min(max);
    let (stride, mut position) = (pieces.len().checked_div(count)?, 0);
    let is_held = |_: &mut Range<usize>| {
        position += 1;
        position % stride == 0 && position <= count * stride
    };
    Some(Part::Examples { examples: examples.clone(), pieces: pieces.extract_if(.., is_held).collect() })
}
