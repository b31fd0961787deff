//! Tells an adapter's model from another of the same shape, and from one that has it merged in, by a few of its weights.
//!
//! They are compared by direction and not hashed, so that the model may be quantized or converted.

use super::{Adapter, linears};
use crate::{
    checkpoint::{
        Checkpoint,
        json::{Json, real},
    },
    graph::Pairing,
    tensor::DType,
};
use anyhow::{Context, Result, ensure};
use serde_json::json;
use std::path::Path;

const FILE: &str = "adapter_base.json";
const COUNT: usize = 256;
/// Four-bit weights keep a cosine above 0.99, and unrelated ones have one near 0.
const LEAST_COSINE: f32 = 0.8;
/// Rounding drifts in no particular direction. Over this many weights, its cosine with any is five deviations below this.
const CHANCE_COSINE: f32 = 0.32;

pub fn write(folder: &Path, base: &Checkpoint, adapter: &Adapter) -> Result<()> {
    let (name, weights) = sample(base, adapter)?;
    Json::from(json!({"tensor": name, "first_weights": Vec::from_iter(weights.into_iter().map(real))})).write(&folder.join(FILE))
}

/// An adapter from another program has no such file, and passes.
pub fn check(folder: &Path, base: &Checkpoint, adapter: &Adapter) -> Result<()> {
    let path = folder.join(FILE);
    let expected = Json::read_optional(&path)?.get::<Vec<f32>>("first_weights").with_context(|| path.display().to_string())?;
    let (Some(expected), (name, found)) = (expected, sample(base, adapter)?) else { return Ok(()) };
    ensure!(expected.len() == found.len(), "{} should have {} `first_weights`", path.display(), found.len());
    let [drift, change] = [(&found, &expected), (&sample(&adapter.merge(base, Some(DType::F32)), adapter)?.1, &found)]
        .map(|(to, from)| Vec::from_iter(to.iter().zip(from).map(|(to, from)| to - from)));
    let (along, size) = (dot(&drift, &change), length(&change));
    let is_merged = along > 0.5 * size * size && along > CHANCE_COSINE * size * length(&drift);
    ensure!(!is_merged, "the model has it merged in already, and would get it twice");
    ensure!(
        dot(&found, &expected) >= LEAST_COSINE * length(&found) * length(&expected),
        "it was trained on another model of the same shape: `{name}` does not have the weights in {FILE}"
    );
    Ok(())
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn length(vector: &[f32]) -> f32 {
    dot(vector, vector).sqrt()
}

/// From the last matrix that the adapter changes, with its rows in PEFT's order.
fn sample(base: &Checkpoint, adapter: &Adapter) -> Result<(String, Vec<f32>)> {
    let slot = linears(base).filter(|slot| adapter.changes.contains_key(&slot.name)).last().context("it changes no matrix")?;
    let tensor = base.tensors.get(&slot.name).with_context(|| format!("the model has no `{}`", slot.name))?;
    let tensor = base.for_pairing(&slot, tensor, base.pairing(), Pairing::HalfSplit)?;
    let mut weights = tensor.slice(0..COUNT.div_ceil(slot.cols).min(slot.rows)).to_f32();
    weights.truncate(COUNT);
    Ok((slot.name, weights))
}
