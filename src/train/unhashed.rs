//! Looks for damage in a state that shadelm 0.2.0 saved, which has no hash.

use super::{
    record::Record,
    state::{Entry, trained_weights},
};
use crate::{
    graph::{Pairing, State},
    load::Model,
    model::{Adapter, Checkpoint},
    tensor::{Bytes, Tensor},
};
use anyhow::{Result, ensure};
use std::{collections::BTreeMap, path::Path};

/// One moment may be zero by chance, but not this many in a row.
const RUN: usize = 16;

pub fn check(folder: &Path, entries: &[(Entry, Bytes)], model: &Model, record: &Record) -> Result<()> {
    check_weights(folder, entries, model)?;
    entries.iter().filter(|(entry, _)| entry.state == State::Variance).try_for_each(|(entry, variance)| {
        let mean = entries.iter().find(|(other, _)| other.name == entry.name && other.state == State::Mean);
        ensure!(mean.is_some_and(|(_, mean)| moments_agree(mean, variance, record)), "the moments of `{}` disagree", entry.name);
        Ok(())
    })
}

/// Compares the state with the model or adapter that was exported from it, unless that has been moved away.
fn check_weights(folder: &Path, entries: &[(Entry, Bytes)], model: &Model) -> Result<()> {
    let of_adapter =
        |mut adapter: Adapter| BTreeMap::from_iter(adapter.tensors_mut().map(|(name, tensor)| (name, tensor.clone())));
    let of_model = |checkpoint: Checkpoint| checkpoint.with_pairing(Pairing::HalfSplit).map(|checkpoint| checkpoint.tensors);
    let (state, exported): (BTreeMap<String, Tensor>, _) = match trained_weights(entries, model)? {
        (_, Some(adapter)) => (of_adapter(adapter), Adapter::open(folder, &model.checkpoint).map(of_adapter)),
        (checkpoint, None) => (of_model(checkpoint)?, Checkpoint::open(&folder.to_string_lossy()).and_then(of_model)),
    };
    for (name, exported) in exported.unwrap_or_default() {
        let is_same = state.get(&name).is_some_and(|tensor| tensor.to_f32() == exported.to_f32());
        ensure!(is_same, "`{name}` differs from the weights that were saved with it");
    }
    Ok(())
}

/// A gradient that moved one of AdamW's moments moved the other too, so neither is zero alone until it underflows.
fn moments_agree(mean: &[u8], variance: &[u8], record: &Record) -> bool {
    let (beta1, beta2) = (record.recipe.beta1, record.recipe.beta2);
    let (mean_lasts, variance_lasts) = (beta1.powf(record.step as f32) > 1e-15, beta1 * beta1 <= beta2);
    let values = |bytes: &[u8]| -> [f32; RUN] { bytemuck::pod_read_unaligned(bytes) };
    let runs = mean.chunks_exact(size_of::<[f32; RUN]>()).zip(variance.chunks_exact(size_of::<[f32; RUN]>()));
    runs.map(|(mean, variance)| (values(mean), values(variance))).all(|(mean, variance)| {
        let is_wiped =
            |wiped: [f32; RUN], other: [f32; RUN]| wiped == [0.0; RUN] && other.iter().any(|value| value.abs() > 1e-12);
        let is_possible =
            mean.iter().chain(&variance).all(|value| value.is_finite()) && variance.iter().all(|&value| value >= 0.0);
        is_possible && !(mean_lasts && is_wiped(mean, variance)) && !(variance_lasts && is_wiped(variance, mean))
    })
}
