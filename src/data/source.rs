//! What a user means by the name of some data: a file, a pattern, a folder, standard input or a data set on the hub.

use anyhow::{Context, Result, bail, ensure};
use std::{
    collections::BTreeSet,
    path::{Path, PathBuf},
};

/// What the name of a data set on the Hugging Face hub starts with.
pub const HUB_PREFIX: &str = "hf://datasets/";
/// The endings of files whose names say which split they hold. A text's name may have `test` in it by chance.
const SPLIT_ENDINGS: [&str; 7] = ["jsonl", "ndjson", "json", "csv", "tsv", "parquet", "bin"];
/// The stems of the files that describe a data set.
const DESCRIPTIONS: [&str; 6] = ["readme", "license", "licence", "dataset_info", "dataset_infos", "dataset_dict"];

/// One file or stream of data.
#[derive(Clone, Debug)]
pub struct Source {
    /// What messages and saved runs call it.
    pub name: String,
    /// `None` for standard input.
    pub path: Option<PathBuf>,
}

impl Source {
    pub fn file(path: &Path) -> Self {
        Self { name: path.display().to_string(), path: Some(path.into()) }
    }

    /// Whether it can be read only once.
    pub fn is_stream(&self) -> bool {
        !self.path.as_deref().is_some_and(Path::is_file)
    }
}

/// The part of a data set that a command reads.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Split {
    Train,
    Validation,
    Test,
}

impl Split {
    /// The split that the last fitting word of a file's path names, as in `data/train-00000-of-00002.parquet`.
    fn of(file: &str) -> Option<Self> {
        let file = file.to_lowercase();
        let split = |word| match word {
            "train" | "training" => Some(Self::Train),
            "validation" | "valid" | "val" | "dev" => Some(Self::Validation),
            "test" | "testing" | "eval" => Some(Self::Test),
            _ => None,
        };
        file.rsplit(|c: char| !c.is_alphabetic()).find_map(split).filter(|_| has_split_ending(&file))
    }
}

fn has_split_ending(file: &str) -> bool {
    let file = file.to_lowercase();
    file.rsplit('.').find(|ending| !["gz", "zst", "zstd"].contains(ending)).is_some_and(|ending| SPLIT_ENDINGS.contains(&ending))
}

/// The sources that some names stand for.
#[derive(Debug, Default)]
pub struct Sources {
    pub files: Vec<Source>,
    /// With [`Split::Train`], the validation splits of the folders and data sets.
    pub validation: Vec<Source>,
    /// What a user should know of the choice.
    pub notes: Vec<String>,
}

impl Sources {
    /// Finds the files, and downloads those of the hub. Of a folder or a data set that has splits, it takes only `split`.
    pub fn find(names: &[PathBuf], split: Split) -> Result<Self> {
        let mut sources = Self::default();
        names.iter().try_for_each(|name| sources.add(name, split))?;
        Ok(sources)
    }

    fn add(&mut self, path: &Path, split: Split) -> Result<()> {
        let name = path.to_string_lossy();
        if name == "-" {
            self.files.push(Source { name: "standard input".into(), path: None });
        } else if path.is_dir() {
            let folder = path.components().as_path();
            let paths = matches(&Path::new(&glob::Pattern::escape(&name)).join("**/*").to_string_lossy())?;
            // A pattern's matches have no `.` at their start.
            let start = folder.strip_prefix(".").unwrap_or(folder);
            let within = |file: &PathBuf| file.strip_prefix(folder).or(file.strip_prefix(start)).ok().map(Path::to_owned);
            // A run's output may lie among its data.
            let runs =
                Vec::from_iter(paths.iter().filter(|path| path.ends_with("training.json")).filter_map(|path| path.parent()));
            let files =
                paths.iter().filter(|path| !path.is_dir() && !runs.iter().any(|run| path.starts_with(run))).filter_map(within);
            let files = Vec::from_iter(files.map(|file| file.to_string_lossy().replace(std::path::MAIN_SEPARATOR, "/")));
            self.add_folder(&name, &files, split, |file| Ok(Source::file(&path.join(file))))?;
        } else if path.exists() {
            self.files.push(Source::file(path));
        } else if name.starts_with(HUB_PREFIX) {
            #[cfg(feature = "hub")]
            self.add_repository(&crate::hub::Hub::from_env()?, &name, split)?;
            ensure!(cfg!(feature = "hub"), "{name} needs a shadelm that is built with the Cargo feature `hub`");
        } else {
            let paths = matches(&name)?;
            let is_id = name.split('/').count() == 2 && !name.contains(['.', '*']);
            let hint = if is_id { format!("; a data set on the Hugging Face hub is {HUB_PREFIX}{name}") } else { String::new() };
            ensure!(!paths.is_empty(), "{name}: no such file{hint}");
            paths.iter().try_for_each(|path| self.add(path, split))?;
        }
        Ok(())
    }

    /// Chooses among a folder's `files`, whose paths are relative to it, and has `get` supply each that is chosen.
    pub(super) fn add_folder(
        &mut self,
        name: &str,
        files: &[String],
        split: Split,
        mut get: impl FnMut(&str) -> Result<Source>,
    ) -> Result<()> {
        let is_hidden = |file: &str| file.split('/').any(|part| part.starts_with('.'));
        let mut files = Vec::from_iter(files.iter().map(String::as_str).filter(|file| !is_hidden(file)));
        if files.iter().any(|file| has_split_ending(file)) {
            let stem = |file: &str| Path::new(file).file_stem().unwrap_or_default().to_string_lossy().to_lowercase();
            files.retain(|file| !DESCRIPTIONS.contains(&stem(file).as_str()));
        }
        ensure!(!files.is_empty(), "{name} has no files of data");

        let of = |split| Vec::from_iter(files.iter().copied().filter(|file| Split::of(file) == split));
        let order: &[_] = match split {
            Split::Train => &[Some(Split::Train)],
            Split::Validation => &[Some(Split::Validation), Some(Split::Test)],
            Split::Test => &[Some(Split::Test), Some(Split::Validation)],
        };
        let chosen = order.iter().map(|&split| of(split)).find(|files| !files.is_empty()).unwrap_or(files.clone());
        let own = Split::of(chosen[0]).filter(|_| chosen.len() < files.len() || split == Split::Train);
        if own == Some(Split::Train)
            && let Some(file) = of(None).into_iter().find(|file| has_split_ending(file))
        {
            bail!("{file} belongs to no split of {name}, and {} does; name the files to read, or a pattern for them", chosen[0]);
        }
        if split == Split::Train
            && of(Some(Split::Train)).is_empty()
            && let Some(file) = files.iter().find(|file| Split::of(file).is_some())
        {
            bail!("{file} may be for testing, and {name} has no train split; name the files to read, or a pattern for them");
        }
        // The hub numbers the files of each split, and `train_sft` is another split than `train_prefs`.
        let names = BTreeSet::from_iter(
            chosen.iter().filter(|file| file.contains("-of-")).filter_map(|file| file.split_once("-0")).map(|parts| parts.0),
        );
        if let (Some(_), names @ [first, _, ..]) = (own, &Vec::from_iter(names)[..]) {
            bail!(
                "{name} has several such splits, {}; name one, as in '{}/{first}-*'",
                listed(names),
                name.trim_end_matches('/')
            );
        }
        // The configurations of a data set may repeat each other's records, or have nothing in common.
        let folders = BTreeSet::from_iter(chosen.iter().map(|file| file.rsplit_once('/').map_or(".", |(folder, _)| folder)));
        if let (Some(_), folders @ [_, .., last]) = (own, &Vec::from_iter(folders)[..]) {
            let (folders, start) = (listed(folders), name.trim_end_matches('/'));
            bail!("{name} holds several data sets, in {folders}; name one, as in {start}/{last}");
        }

        let validation = if split == Split::Train { of(Some(Split::Validation)) } else { Vec::new() };
        let read = BTreeSet::from_iter(chosen.iter().chain(&validation));
        let others = Vec::from_iter(files.iter().copied().filter(|file| !read.contains(file)));
        if !others.is_empty() {
            self.notes.push(format!("{name}: reading {}, and not {}", listed(&chosen), listed(&others)));
        }
        chosen.into_iter().try_for_each(|file| get(file).map(|source| self.files.push(source)))?;
        validation.into_iter().try_for_each(|file| get(file).map(|source| self.validation.push(source)))
    }
}

/// The paths that a pattern matches, in the order of their names.
fn matches(pattern: &str) -> Result<Vec<PathBuf>> {
    let options = glob::MatchOptions { require_literal_leading_dot: true, ..glob::MatchOptions::new() };
    Ok(glob::glob_with(pattern, options).with_context(|| format!("{pattern}: no such file"))?.collect::<Result<_, _>>()?)
}

/// The first few names of a list.
pub(super) fn listed(names: &[&str]) -> String {
    match names.split_at_checked(6) {
        Some((first, rest @ [_, ..])) => format!("{} and {} more", first.join(", "), rest.len()),
        _ => names.join(", "),
    }
}
