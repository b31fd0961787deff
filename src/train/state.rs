//! `training.state`: the trained weights and the optimizer's moments, as safetensors.
//!
//! Each tensor is flat f32, named `{weights|mean|variance}/{its name in the checkpoint or the adapter}`.
//! A matrix that Muon trains has no variance.

use super::{record::Record, stepper::Stepper};
use crate::{
    format::{
        file,
        safetensors::{read_safetensors, write_safetensors_header},
    },
    graph::{Graph, State, Weight},
    load::Model,
    model::{Adapter, Checkpoint},
    tensor::{Bytes, DType, Tensor},
};
use anyhow::{Context, Result, anyhow, ensure};
use safetensors::Dtype;
use std::{collections::BTreeMap, io::Write, path::Path};
use xxhash_rust::xxh3::Xxh3;

const STATE: &str = "training.state";
const DAMAGED: &str = "restore it from a copy, or start a new run from the model or adapter in its folder";
const PARTS: [(&str, State); 3] = [("weights", State::Weights), ("mean", State::Mean), ("variance", State::Variance)];

/// One tensor of the file: the graph's weights that share a name, concatenated.
pub struct Entry {
    key: String,
    pub name: String,
    pub state: State,
    /// Each weight with its size in bytes.
    weights: Vec<(Weight, usize)>,
}

impl Entry {
    fn size(&self) -> usize {
        self.weights.iter().map(|(_, size)| size).sum()
    }
}

fn entries(graph: &Graph) -> Vec<Entry> {
    let mut named = BTreeMap::<&str, Vec<_>>::new();
    for &weight in graph.trained() {
        named.entry(&graph.weights()[weight.0].name).or_default().push((weight, graph[weight].size()));
    }
    let part = |(part, state)| {
        let kept = named.iter().filter(move |(_, weights)| graph.method(weights[0].0).states().contains(&state));
        kept.map(move |(name, weights)| Entry {
            key: format!("{part}/{name}"),
            name: name.to_string(),
            state,
            weights: weights.clone(),
        })
    };
    PARTS.into_iter().flat_map(part).collect()
}

/// Estimates the bytes of one save, and of its exported weights with their tokenizer and small files.
pub fn save_sizes(graph: &Graph, vocab: usize) -> [u64; 2] {
    const BYTES_PER_TOKEN: usize = 100;
    const SMALL_FILES: usize = 256 << 10;
    let size = |entries: Vec<Entry>| entries.iter().map(Entry::size).sum::<usize>();
    let exported = size(weight_entries(graph)) + vocab * BYTES_PER_TOKEN + SMALL_FILES;
    [size(entries(graph)) + exported, exported].map(|bytes| bytes as u64)
}

fn weight_entries(graph: &Graph) -> Vec<Entry> {
    entries(graph).into_iter().filter(|entry| entry.state == State::Weights).collect()
}

/// Writes the state one tensor at a time, and returns the hash of the tensors' bytes. Fails on a value that is not finite.
pub fn write(folder: &Path, stepper: &mut Stepper) -> Result<String> {
    write_entries(folder, &entries(stepper.graph()), stepper)
}

/// Writes the model or its adapter with the learner's weights, and no state.
pub fn export_learner(folder: &Path, stepper: &mut Stepper, model: &Model) -> Result<()> {
    write_entries(folder, &weight_entries(stepper.graph()), stepper)?;
    export(folder, stepper.graph(), model)?;
    Ok(std::fs::remove_file(folder.join(STATE))?)
}

fn write_entries(folder: &Path, entries: &[Entry], stepper: &mut Stepper) -> Result<String> {
    let mut hash = Xxh3::new();
    file::write_atomically(&folder.join(STATE), |out| {
        let tensors = entries.iter().map(|entry| (entry.key.clone(), Dtype::F32, vec![entry.size() / size_of::<f32>()]));
        write_safetensors_header(out, tensors)?;
        for Entry { key, state, weights, .. } in entries {
            for &(weight, _) in weights {
                let values = stepper.learner_mut().read_state(weight, *state)?;
                ensure!(values.iter().all(|value| value.is_finite()), "`{key}` is not finite; lower `Job::lr`");
                out.write_all(bytemuck::cast_slice(&values))?;
                hash.update(bytemuck::cast_slice(&values));
            }
        }
        Ok(())
    })?;
    Ok(hex(&hash))
}

fn hex(hash: &Xxh3) -> String {
    format!("{:016x}", hash.digest())
}

/// Each entry with its mapped bytes.
fn read(folder: &Path, entries: Vec<Entry>) -> Result<Vec<(Entry, Bytes)>> {
    let path = folder.join(STATE);
    let damaged = || format!("{} is truncated or damaged; {DAMAGED}", path.display());
    let mut stored = read_safetensors(&file::map(&path)?).with_context(damaged)?;
    let find = |entry: Entry| {
        let bytes = stored.remove(&entry.key).map(|tensor| tensor.bytes).filter(|bytes| bytes.len() == entry.size());
        let bytes = bytes.with_context(|| format!("{} has no `{}` of the model's size", path.display(), entry.key))?;
        Ok((entry, bytes))
    };
    entries.into_iter().map(find).collect()
}

/// Loads the state into the learner. Fails if the file is not the one that was saved with `record`.
///
/// If the record has no hash of the file, `check_unhashed` judges its tensors.
pub fn restore(
    folder: &Path,
    stepper: &mut Stepper,
    record: &Record,
    check_unhashed: impl FnOnce(&[(Entry, Bytes)]) -> Result<()>,
) -> Result<()> {
    let (entries, mut hash) = (read(folder, entries(stepper.graph()))?, Xxh3::new());
    for (entry, bytes) in &entries {
        let mut rest = &bytes[..];
        for &(weight, size) in &entry.weights {
            stepper.learner_mut().write_state(weight, entry.state, &bytemuck::pod_collect_to_vec(&rest[..size]))?;
            rest = &rest[size..];
        }
        hash.update(bytes);
        bytes.release();
    }
    let checked = match &record.state_hash {
        Some(saved) if *saved == hex(&hash) => Ok(()),
        Some(_) => Err(anyhow!("its hash is not the one that was saved with step {}", record.step)),
        None => check_unhashed(&entries),
    };
    checked.map_err(|cause| anyhow!("{} is damaged: {cause:#}; {DAMAGED}", folder.join(STATE).display()))
}

/// Writes the model, or its adapter, with the saved weights. They are read from the mapped file as they are written.
pub fn export(folder: &Path, graph: &Graph, model: &Model) -> Result<()> {
    match trained_weights(&read(folder, weight_entries(graph))?, model)? {
        (base, Some(adapter)) => adapter.write(folder, &base),
        (checkpoint, None) => checkpoint.write_huggingface(folder),
    }
}

/// The model and its adapter, with the trained weights replaced by those in `entries`.
pub fn trained_weights(entries: &[(Entry, Bytes)], model: &Model) -> Result<(Checkpoint, Option<Adapter>)> {
    let saved = entries.iter().filter(|(entry, _)| entry.state == State::Weights);
    let saved = BTreeMap::from_iter(saved.map(|(entry, bytes)| (entry.name.as_str(), bytes)));
    let replace = |name: &str, tensor: &mut Tensor| {
        let bytes = *saved.get(name).with_context(|| format!("`{name}` was not trained"))?;
        Tensor::new(tensor.rows(), tensor.cols(), DType::F32, bytes.clone()).map(|trained| *tensor = trained)
    };
    let (mut checkpoint, mut adapter) = (model.checkpoint.clone(), model.adapter.clone());
    match &mut adapter {
        Some(adapter) => adapter.tensors_mut().try_for_each(|(name, tensor)| replace(&name, tensor))?,
        None => checkpoint
            .tensors
            .iter_mut()
            .filter(|(name, _)| saved.contains_key(name.as_str()))
            .try_for_each(|(name, tensor)| replace(name, tensor))?,
    }
    Ok((checkpoint, adapter))
}
