//! Files of tokens, cut into the sequences of training and of validation.

use super::{Job, Recipe, order::shuffled, record::Identity};
use crate::{
    Model,
    checkpoint::TokenizerSource,
    graph::Batch,
    text::{Tokens, read_tokens},
};
use anyhow::{Context, Result, bail, ensure};
use std::{
    ops::Range,
    path::{Path, PathBuf},
    sync::Arc,
};

/// With no validation data, at most one token in this many is held out.
const HELD_OUT: usize = 20;

pub struct Data {
    pub train: Corpus,
    /// Empty if there is no validation.
    pub val: Corpus,
    pub train_files: Vec<Identity>,
    pub val_files: Vec<Identity>,
    /// The model has only the stand-in byte tokenizer, and another one made these ids.
    pub is_foreign: bool,
}

impl Data {
    /// Reads and checks every file.
    pub fn read(job: &Job, model: &Model, seq: usize) -> Result<Self> {
        let ((mut train, train_files), (mut val, val_files)) = (read_files(&job.data, model)?, read_files(&job.val, model)?);
        let files = train.iter().zip(&train_files).chain(val.iter().zip(&val_files));
        let is_foreign = model.checkpoint.tokenizer == Some(TokenizerSource::Bytes) && is_past_bytes(files)?;
        let step = job.per_step() * seq;
        let check = |name: &str, tokens: usize| {
            let (sequences, needed) = (job.per_step(), step + 1);
            ensure!(
                tokens >= needed,
                "{name} has {tokens} tokens, and one step of {sequences} × {seq} needs {needed}; lower --batch or --seq"
            );
            Ok(())
        };
        if job.no_shuffle || train.len() == 1 {
            train.iter().zip(&train_files).try_for_each(|(part, file)| check(&file.name, part.targets.len() + 1))?;
        }
        check("--data", targets(&train) + 1)?;

        if val.is_empty() && job.val_every != Some(0) {
            val.extend(hold_out(&mut train, job, step));
        }
        if job.no_shuffle {
            // As in llm.c, a batch never spans two files, and what is left of a file is skipped.
            train.iter_mut().for_each(|part| part.targets.end -= part.targets.len() % step);
        }
        Ok(Self { train: Corpus::new(train, seq), val: Corpus::new(val, seq), train_files, val_files, is_foreign })
    }

    /// The sequences of a step, from 1. They follow from the recipe alone, so a save need not record a position.
    pub fn step(&self, recipe: &Recipe, step: usize) -> impl Iterator<Item = Batch> + Clone {
        let count = self.train.len();
        recipe
            .places(step, count)
            .map(move |place| self.train.get(if recipe.no_shuffle { place % count } else { shuffled(place, count, recipe.seed) }))
    }

    pub fn validation(&self, recipe: &Recipe) -> impl Iterator<Item = Batch> + Clone {
        let most = recipe.val_batches.saturating_mul(recipe.batch * recipe.accumulate);
        (0..self.val.len().min(most)).map(|index| self.val.get(index))
    }
}

/// Some of a file's tokens, each to be predicted from those before it.
struct Part {
    tokens: Arc<Tokens>,
    targets: Range<usize>,
}

fn targets(parts: &[Part]) -> usize {
    parts.iter().map(|part| part.targets.len()).sum()
}

fn read_files(patterns: &[PathBuf], model: &Model) -> Result<(Vec<Part>, Vec<Identity>)> {
    let paths = patterns.iter().map(|pattern| expand(pattern)).collect::<Result<Vec<_>>>()?;
    let read = |path: &PathBuf| {
        let tokens = read_tokens(path, model.tokenizer.as_ref(), model.checkpoint.config.vocab)?;
        ensure!(tokens.len() >= 2, "{} has {} tokens, and a prediction needs 2", path.display(), tokens.len());
        let identity = Identity::new(path.display(), tokens.fingerprint());
        Ok((Part { targets: 1..tokens.len(), tokens: Arc::new(tokens) }, identity))
    };
    paths.iter().flatten().map(read).collect()
}

/// Whether the files have ids that are no bytes. It fails if only some of them do.
fn is_past_bytes<'a>(files: impl Iterator<Item = (&'a Part, &'a Identity)>) -> Result<bool> {
    let files = files.map(|(part, file)| (part.tokens.largest(), &file.name));
    let (bytes, others): (Vec<_>, Vec<_>) = files.partition(|&(largest, _)| largest <= u8::MAX.into());
    if let (Some((_, bytes)), Some((largest, other))) = (bytes.first(), others.first()) {
        bail!("{bytes} reads as bytes, but {other} has ids up to {largest} from another tokenizer; name that one with -z");
    }
    Ok(!others.is_empty())
}

/// The file itself if there is one, else the pattern's matches in the order of their names.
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

/// Takes the end off the longest file. It leaves a step of `step` tokens, and all that one pass in order would read.
fn hold_out(parts: &mut [Part], job: &Job, step: usize) -> Option<Part> {
    let longest = (0..parts.len()).max_by_key(|&index| parts[index].targets.len())?;
    let (total, length) = (targets(parts), parts[longest].targets.len());
    let spare = if job.no_shuffle {
        let steps_in = |parts: &[Part]| parts.iter().map(|part| part.targets.len() / step).sum::<usize>();
        let one_pass = job.steps.filter(|&steps| steps <= steps_in(parts)).unwrap_or(0);
        length.saturating_sub(one_pass.saturating_sub(steps_in(&parts[..longest])).max(1) * step)
    } else {
        (total - step).min(length / 2)
    };
    let held = spare.min(total / HELD_OUT).min(job.val_batches.saturating_mul(step));
    let Part { tokens, targets } = &mut parts[longest];
    targets.end -= held;
    (held > 0).then(|| Part { tokens: tokens.clone(), targets: targets.end..targets.end + held })
}

/// Sequences by number. Each has `seq` tokens, but for the last of a file.
pub struct Corpus {
    parts: Vec<Part>,
    /// The number of each part's first sequence, and then the count of all.
    starts: Vec<usize>,
    seq: usize,
}

impl Corpus {
    fn new(parts: Vec<Part>, seq: usize) -> Self {
        let mut starts = vec![0];
        parts.iter().for_each(|part| starts.push(starts[starts.len() - 1] + part.targets.len().div_ceil(seq)));
        Self { parts, starts, seq }
    }

    pub fn len(&self) -> usize {
        self.starts[self.parts.len()]
    }

    pub fn tokens(&self) -> usize {
        targets(&self.parts)
    }

    /// Each trained row has a weight of 1.
    pub fn get(&self, index: usize) -> Batch {
        let part = self.starts.partition_point(|&start| start <= index) - 1;
        let Part { tokens, targets } = &self.parts[part];
        let start = targets.start + (index - self.starts[part]) * self.seq;
        Batch::predicting(&Vec::from_iter(tokens.get(start - 1..targets.end.min(start + self.seq))))
    }
}
