//! `training.state`: the trained weights and the optimizer's moments, as safetensors.
//!
//! Each tensor is flat f32, named `{weights|mean|variance}/{its name in the checkpoint or the adapter}`.
//! A matrix that Muon trains has no variance.

use super::Stepper;
use crate::{
    Model,
    checkpoint::file,
    graph::{Graph, State, Weight},
    tensor::{Bytes, DType, Tensor},
};
use anyhow::{Context, Result, ensure};
use safetensors::{Dtype, SafeTensors};
use std::{collections::BTreeMap, io::Write, path::Path};

const STATE: &str = "training.state";
const PARTS: [(&str, State); 3] = [("weights", State::Weights), ("mean", State::Mean), ("variance", State::Variance)];

/// One tensor of the file: the graph's weights that share a name, one after another.
struct Entry {
    key: String,
    name: String,
    state: State,
    /// Each with its size in bytes.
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

/// Holds one tensor in memory at a time, and fails on a value that is not finite.
pub fn write(folder: &Path, stepper: &mut Stepper) -> Result<()> {
    let entries = entries(stepper.graph());
    file::write_atomically(&folder.join(STATE), |out| {
        let tensors = entries.iter().map(|entry| (entry.key.clone(), Dtype::F32, vec![entry.size() / size_of::<f32>()]));
        file::write_safetensors_header(out, tensors)?;
        for Entry { key, state, weights, .. } in &entries {
            for &(weight, _) in weights {
                let values = stepper.learner_mut().read_state(weight, *state)?;
                ensure!(values.iter().all(|value| value.is_finite()), "`{key}` is not finite; lower --lr");
                out.write_all(bytemuck::cast_slice(&values))?;
            }
        }
        Ok(())
    })
}

/// Each entry with its mapped bytes.
fn read(folder: &Path, graph: &Graph) -> Result<Vec<(Entry, Bytes)>> {
    let path = folder.join(STATE);
    let bytes = file::map(&path)?;
    let damaged = || format!("{} is truncated or damaged", path.display());
    let (header, metadata) = SafeTensors::read_metadata(&bytes).with_context(damaged)?;
    let data = bytes.slice(size_of::<u64>() + header..bytes.len());
    let find = |entry: Entry| {
        let range = metadata.info(&entry.key).map(|info| info.data_offsets.0..info.data_offsets.1);
        let range = range.filter(|range| range.len() == entry.size());
        let range = range.with_context(|| format!("{} has no `{}` of the model's size", path.display(), entry.key))?;
        Ok((entry, data.slice(range)))
    };
    entries(graph).into_iter().map(find).collect()
}

pub fn restore(folder: &Path, stepper: &mut Stepper) -> Result<()> {
    for (entry, bytes) in read(folder, stepper.graph())? {
        let mut rest = &bytes[..];
        for (weight, size) in entry.weights {
            stepper.learner_mut().write_state(weight, entry.state, &bytemuck::pod_collect_to_vec(&rest[..size]))?;
            rest = &rest[size..];
        }
        bytes.release();
    }
    Ok(())
}

/// Writes the model, or its adapter, with the saved weights. They are read from the mapped file as they are written.
pub fn export(folder: &Path, graph: &Graph, model: &Model) -> Result<()> {
    let saved = read(folder, graph)?.into_iter().filter(|(entry, _)| entry.state == State::Weights);
    let saved = BTreeMap::from_iter(saved.map(|(entry, bytes)| (entry.name, bytes)));
    let replace = |name: &str, tensor: &mut Tensor| {
        let bytes = saved.get(name).with_context(|| format!("`{name}` was not trained"))?;
        Tensor::new(tensor.rows(), tensor.cols(), DType::F32, bytes.clone()).map(|trained| *tensor = trained)
    };
    if let Some(mut adapter) = model.adapter.clone() {
        adapter.tensors_mut().try_for_each(|(name, tensor)| replace(&name, tensor))?;
        return adapter.write(folder, &model.checkpoint);
    }
    let mut checkpoint = model.checkpoint.clone();
    checkpoint.tensors.iter_mut().try_for_each(|(name, tensor)| replace(name, tensor))?;
    checkpoint.write_huggingface(folder)
}
