//! `training.json`: what a run is, and how far its last save had come.

use super::{recipe::Recipe, stepper::MicroBatch};
use crate::{
    format::{file, json::Json},
    gpu::Tiling,
    load::Model,
    model::{Adapter, Checkpoint},
};
use anyhow::{Context, Result, bail, ensure};
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};
use std::{collections::BTreeSet, fmt::Display, path::Path};
use xxhash_rust::xxh3::Xxh3;

pub const RECORD: &str = "training.json";
/// The version of the record, the state file and the data's order. A run of every earlier version must still resume.
///
/// Version 2 holds validation data out of all files. A run keeps the version that it started with.
pub const VERSION: u32 = 2;
/// Keys of a config that have no bearing on training.
const SAMPLING: &str =
    "do_sample temperature top_k top_p min_p repetition_penalty presence_penalty frequency_penalty stop_strings";

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Record {
    pub version: u32,
    /// Steps taken. 0 means that there is no save yet.
    pub step: usize,
    pub model: Identity,
    /// The model's settings, under the keys of `config.json` and `generation_config.json`.
    pub config: Map<String, Value>,
    pub tokenizer: Option<Identity>,
    /// The date that the chat template writes, if it writes one.
    pub clock: Option<String>,
    /// The adapter that the run started from.
    pub adapter: Option<Identity>,
    pub data: Vec<Identity>,
    pub val: Vec<Identity>,
    pub recipe: Recipe,
    #[serde(rename = "split")]
    pub micro_batch: MicroBatch,
    /// A GPU's tile sizes. Like the micro-batch, they set the order of sums.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub tiling: Option<Tiling>,
    /// A GPU's kernel variants, as `Kernels` prints them.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub kernels: Option<String>,
    /// The hash of `training.state`. Saves from shadelm 0.2.0 have none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub state_hash: Option<String>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub best: Option<Best>,
    /// What `Job::resumed` reads. Earlier versions of shadelm saved none.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub invocation: Option<Value>,
}

/// The validation with the lowest loss after any step. The weights that it scored are in `best/`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Best {
    /// The step before the validation.
    pub step: usize,
    /// The validation's loss.
    pub val_loss: f32,
}

/// An input of the run, identified by a hash of its content so that it may be moved.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Identity {
    pub name: String,
    hash: String,
}

impl Best {
    const FILE: &str = "best.json";

    /// What the weights in `folder` scored. After a kill, they may be later than the run's last save.
    pub(super) fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(Self::FILE);
        let parse = || serde_json::from_value(Json::read(&path)?.0.into()).with_context(|| path.display().to_string());
        path.exists().then(parse).transpose()
    }

    pub(super) fn write(self, folder: &Path) -> Result<()> {
        file::write_atomically(&folder.join(Self::FILE), |out| Ok(serde_json::to_writer(out, &self)?))
    }
}

impl Identity {
    pub fn new(name: impl Display, hash: u64) -> Self {
        Self { name: name.to_string(), hash: format!("{hash:016x}") }
    }

    /// Hashes the tensors' names and shapes, and the first row of each tensor unless the weights are `random`.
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

    pub fn of_adapter(folder: &Path, adapter: &Adapter) -> Self {
        let mut hash = Xxh3::new();
        hash.update(&adapter.scale.to_le_bytes());
        for factor in adapter.changes.values().flat_map(|change| [&change.a, &change.b]) {
            hash.update(bytemuck::cast_slice(&factor.to_f32()));
        }
        adapter.modules_to_save.values().for_each(|tensor| hash.update(bytemuck::cast_slice(&tensor.slice(0..1).to_f32())));
        Self::new(folder.display(), hash.digest())
    }

    pub fn of_tokenizer(model: &Model) -> Option<Self> {
        Some(Self::new(model.checkpoint.tokenizer.as_ref()?, model.tokenizer.as_ref()?.fingerprint()))
    }
}

impl Record {
    pub fn read(folder: &Path) -> Result<Option<Self>> {
        let path = folder.join(RECORD);
        let parse = |mut json: Json| {
            let version: u32 = json.require("version")?;
            ensure!(
                (1..=VERSION).contains(&version),
                "the run has format version {version}, and this shadelm reads 1 to {VERSION}"
            );
            // Kernels change between versions. Where the saved tile sizes no longer exist, the device's own do.
            let tiling = json.0.remove("tiling").and_then(|tiling| serde_json::from_value::<Tiling>(tiling).ok()?.check().ok());
            let record = Self { tiling, ..serde_json::from_value(json.0.into())? };
            let Recipe { steps, batch, .. } = record.recipe;
            ensure!(record.step <= steps && (1..=batch).contains(&record.micro_batch.batch), "its step or split is out of range");
            Ok(record)
        };
        path.exists().then(|| parse(Json::read(&path)?).with_context(|| path.display().to_string())).transpose()
    }

    pub fn write(&self, folder: &Path) -> Result<()> {
        file::write_atomically(&folder.join(RECORD), |out| Ok(serde_json::to_writer_pretty(out, self)?))
    }

    /// Whether shadelm 0.2.0 made the last save. It read some data and some tokenizers' files by other rules.
    pub fn is_from_0_2(&self) -> bool {
        self.step > 0 && self.state_hash.is_none()
    }

    /// This run with the data of `now`, and with the settings whose defaults follow from the data.
    pub fn with_data_of(&self, now: &Self) -> Self {
        let Recipe { seq, epochs, steps, warmup, val_every, .. } = now.recipe;
        let recipe = Recipe { seq, epochs, steps, warmup, val_every, ..self.recipe.clone() };
        let mut run = Self { data: now.data.clone(), val: now.val.clone(), recipe, ..self.clone() };
        // The same files may now give more added tokens, another template, or other start and end tokens.
        if self.is_from_0_2() && self.tokenizer.is_some() && now.tokenizer.is_some() {
            run.tokenizer = now.tokenizer.clone();
            for key in ["bos_token_id", "eos_token_id"] {
                run.config.insert(key.into(), now.config.get(key).cloned().unwrap_or_default());
            }
        }
        run
    }

    /// Whether the validation losses of `now` compare with this run's. Held-out data changes with the training data.
    pub fn has_same_validation(&self, now: &Self) -> bool {
        let [was, is] = [self, now].map(|run| run.tokenizer.iter().chain(&run.val).map(|file| &file.hash));
        self.has_same_tokens(now) || !self.val.is_empty() && was.eq(is)
    }

    /// Whether `now` reads the same tokens from its files, with the same tokenizer.
    pub fn has_same_tokens(&self, now: &Self) -> bool {
        let [was, is] = [self, now].map(|run| run.tokenizer.iter().chain(&run.data).chain(&run.val).map(|file| &file.hash));
        was.eq(is)
    }

    /// Fails, naming what has changed, unless `now` is the same run.
    pub fn check_same(&self, now: &Self) -> Result<()> {
        let [was, is] = [self, now].map(|run| run.recipe.ranks);
        ensure!(was == is, "the run had {was} rank(s), and now has {is}; start it with mpirun -n {was}");
        ensure!(self.model.hash == now.model.hash, "the run started from another model, {}", self.model.name);
        for (what, files) in
            [("the tokenizer", [&self.tokenizer, &now.tokenizer]), ("`Options::adapter`", [&self.adapter, &now.adapter])]
        {
            let [was, is] = files.map(|file| file.as_ref().map_or(("none", ""), |file| (&file.name, &file.hash)));
            ensure!(was.1 == is.1, "{what} has changed: it was {}, and now is {}", was.0, is.0);
        }
        let [was, is] = [self, now].map(|run| {
            Map::from_iter(run.config.clone().into_iter().filter(|(key, _)| !SAMPLING.split(' ').any(|name| name == key)))
        });
        check_settings(&was, &is, |key| format!("`{key}`")).context("the model's config has changed")?;
        for (option, before, now) in [("`Job::data`", &self.data, &now.data), ("`Job::val`", &self.val, &now.val)] {
            ensure!(before.len() == now.len(), "{option} had {} file(s), and now has {}", before.len(), now.len());
            if let Some((before, now)) = before.iter().zip(now).find(|(before, now)| before.hash != now.hash) {
                bail!("{option} has changed: {} does not give the tokens that {} gave", now.name, before.name);
            }
        }
        check_settings(&self.recipe, &now.recipe, |option| format!("`Recipe::{}`", option.replace('-', "_")))
    }
}

/// Fails with the `name` and both values of each field that differs.
fn check_settings<T: Serialize>(before: &T, now: &T, name: fn(&str) -> String) -> Result<()> {
    // Going through text keeps an f32 as short as the user wrote it.
    let fields = |settings| serde_json::from_str::<Map<String, Value>>(&serde_json::to_string(settings)?);
    let (before, now) = (fields(before)?, fields(now)?);
    let changes = BTreeSet::from_iter(before.keys().chain(now.keys())).into_iter().filter_map(|key| {
        let [was, is] = [&before, &now]
            .map(|fields| fields.get(key).filter(|value| !value.is_null()).map_or("unset".into(), Value::to_string));
        (was != is).then(|| format!("{} was {was}, and now is {is}", name(key)))
    });
    let changes = Vec::from_iter(changes);
    ensure!(changes.is_empty(), "{}", changes.join("; "));
    Ok(())
}
