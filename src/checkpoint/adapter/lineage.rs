//! Tells an adapter's model from another of the same shape, and from one that has it merged in, by a few of its weights.
//!
//! They are compared by direction and not hashed, so that the model may be quantized or converted.

use super::{Adapter, linears};
use crate::{
    checkpoint::{
        Checkpoint,
        json::{Json, real},
    },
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

pub fn write(folder: &Path, base: &Checkpoint) -> Result<()> {
    let (name, weights) = sample(base)?;
    Json::from(json!({"tensor": name, "first_weights": Vec::from_iter(weights.into_iter().map(real))})).write(&folder.join(FILE))
}

/// An adapter from another program has no such file, and passes.
pub fn check(folder: &Path, base: &Checkpoint, adapter: &Adapter) -> Result<()> {
    let path = folder.join(FILE);
    let expected = Json::read_optional(&path)?.get::<Vec<f32>>("first_weights").with_context(|| path.display().to_string())?;
    let (Some(expected), (name, found)) = (expected, sample(base)?) else { return Ok(()) };
    let [drift, change] = [(&found, &expected), (&sample(&adapter.merge(base, Some(DType::F32)))?.1, &found)]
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

/// From the last linear layer, whose rows no format reorders.
fn sample(base: &Checkpoint) -> Result<(String, Vec<f32>)> {
    let slot = linears(base).last().context("the model has no layers")?;
    let tensor = base.tensors.get(&slot.name).with_context(|| format!("the model has no `{}`", slot.name))?;
    let mut weights = tensor.slice(0..COUNT.div_ceil(slot.cols).min(slot.rows)).to_f32();
    weights.truncate(COUNT);
    Ok((slot.name, weights))
}
