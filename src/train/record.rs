//! `training.json`: what a run is, and how far its last save had come.

use super::{Recipe, Split};
use crate::checkpoint::{Checkpoint, file, json::Json};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use std::{fmt::Display, path::Path};
use xxhash_rust::xxh3::Xxh3;

pub const RECORD: &str = "training.json";
/// Of the record, the state file and the order of the data. Every earlier version must still resume.
pub const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    /// Steps taken. 0 means that there is no save yet.
    pub step: usize,
    pub model: Identity,
    pub data: Vec<Identity>,
    pub val: Vec<Identity>,
    pub recipe: Recipe,
    pub split: Split,
}

/// An input, known by its content so that it may be moved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    hash: String,
}

impl Identity {
    pub fn new(name: impl Display, hash: u64) -> Self {
        Self { name: name.to_string(), hash: format!("{hash:016x}") }
    }

    /// The tensors' names and shapes, and the first row of each unless they are `random`.
    pub fn of_model(checkpoint: &Checkpoint, random: bool) -> Self {
        let mut hash = Xxh3::new();
        for (name, tensor) in &checkpoint.tensors {
            hash.update(format!("{name} {} {}", tensor.rows(), tensor.cols()).as_bytes());
            if !random {
                hash.update(bytemuck::cast_slice(&tensor.slice(0..1).to_f32()));
            }
        }
        Self::new(&checkpoint.name, hash.digest())
    }
}

impl Record {
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(RECORD);
        let parse = |json: Json| {
            let version: u32 = json.require("version")?;
            ensure!(version == VERSION, "the run has format version {version}, and this shadelm reads version {VERSION}");
            let record: Self = serde_json::from_value(json.0.into())?;
            let Recipe { steps, batch, .. } = record.recipe;
            ensure!(record.step <= steps && (1..=batch).contains(&record.split.batch), "its step or split is out of range");
            Ok(record)
        };
        path.exists().then(|| parse(Json::read(&path)?).with_context(|| path.display().to_string())).transpose()
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        file::write_atomically(&folder.join(RECORD), |out| Ok(serde_json::to_writer_pretty(out, self)?))
    }

    /// Fails, naming what has changed, unless `now` is the same run.
    pub fn check_same(&self, now: &Self) -> Result<()> {
        ensure!(self.model.hash == now.model.hash, "the run started from another model, {}", self.model.name);
        for (flag, before, now) in [("--data", &self.data, &now.data), ("--val", &self.val, &now.val)] {
            ensure!(before.len() == now.len(), "{flag} had {} file(s), and now has {}", before.len(), now.len());
            if let Some((before, now)) = before.iter().zip(now).find(|(before, now)| before.hash != now.hash) {
                bail!("{flag} has changed: {} does not give the tokens that {} gave", now.name, before.name);
            }
        }
        // Going through text keeps an f32 as short as the user wrote it.
        let settings = |recipe| serde_json::from_str::<Json>(&serde_json::to_string(recipe)?);
        let (before, now) = (settings(&self.recipe)?.0, settings(&now.recipe)?.0);
        let changed = before.iter().filter(|&(flag, value)| now[flag] != *value);
        let changes: Vec<_> = changed.map(|(flag, value)| format!("--{flag} was {value}, and now is {}", now[flag])).collect();
        ensure!(changes.is_empty(), "{}", changes.join("; "));
        Ok(())
    }
}
