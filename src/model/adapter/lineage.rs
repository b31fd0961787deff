//! Tells an adapter's model from another of the same shape, from another fine-tune of it, and from one that has the adapter
//! merged in, by a few of its weights.
//!
//! The weights are compared and not hashed, so that the model may be quantized or converted.

#[cfg(test)]
mod tests;

use super::{Adapter, linears};
use crate::{
    format::{file, json::Json},
    graph::Pairing,
    model::{Checkpoint, Param, Role, architecture::GgufValues},
    tensor::DType,
};
use anyhow::{Context, Result, ensure};
use half::{bf16, f16};
use serde::{Deserialize, Serialize};
use std::{collections::BTreeMap, path::Path};

const FILE: &str = "adapter_base.json";
const COUNT: usize = 256;
/// Four-bit weights keep a cosine above 0.99, and unrelated ones have one near 0.
const MIN_COSINE: f32 = 0.8;
/// Rounding drifts in no particular direction. Over this many weights, its cosine with any is five deviations below this.
const CHANCE_COSINE: f32 = 0.32;
/// The spacing of the smallest f16 values, which a bf16 weight may lose on its way through GGUF.
const F16_FLOOR: f32 = 1.0 / (1 << 24) as f32;
/// What a block of tiny weights may lose, since its f16 scale is off by half that spacing and is multiplied by up to 2¹².
const BLOCK_FLOOR: f32 = F16_FLOOR * 2048.0;
const FORCE: &str = "name the model that it was trained on, or add `Options::force_adapter`";

#[derive(Serialize)]
struct Lineage {
    /// The last matrix that the adapter changes, and its first weights.
    tensor: String,
    first_weights: Vec<f32>,
    samples: BTreeMap<String, Sample>,
}

/// A tensor's first weights, with its rows in PEFT's order.
#[derive(Serialize, Deserialize)]
struct Sample {
    weights: Vec<f32>,
    /// The most that quantization has moved them, as a root mean square. It is 0 for floats.
    noise: f32,
}

impl Sample {
    fn of(base: &Checkpoint, param: &Param) -> Result<Self> {
        let stored = base.tensors.get(&param.name).with_context(|| format!("the model has no `{}`", param.name))?;
        let bits = stored.dtype().precision().or(stored.int8_parts().map(|_| 8));
        let tensor = param.huggingface_order.apply(&param.for_pairing(stored, base.config.pairing, Pairing::HalfSplit));
        let mut weights = tensor.slice(0..COUNT.div_ceil(param.cols).min(param.rows)).to_f32();
        // Half a step of the coarsest block in these rows.
        let largest = weights.iter().fold(0.0, |largest, weight| weight.abs().max(largest));
        weights.truncate(COUNT);
        Ok(Self { weights, noise: bits.map_or(0.0, |bits| BLOCK_FLOOR.max(largest / (1 << bits) as f32)) })
    }

    /// The relative rounding of the narrowest float that holds the weights. A file's own type may be wider than that.
    fn epsilon(&self) -> f32 {
        let holds = |round: fn(f32) -> f32| self.weights.iter().all(|&weight| round(weight) == weight);
        if holds(|weight| bf16::from_f32(weight).into()) {
            1.0 / 256.0
        } else if holds(|weight| f16::from_f32(weight).into()) {
            1.0 / 2048.0
        } else {
            0.0
        }
    }

    /// Whether both can be roundings of the same weights.
    fn matches(&self, other: &Self) -> bool {
        // Rounding to one type twice gives the same bits.
        let epsilon = if self.epsilon() == other.epsilon() { 0.0 } else { self.epsilon().max(other.epsilon()) };
        let noise = (self.noise + other.noise + F16_FLOOR) * (self.weights.len() as f32).sqrt();
        self.weights.len() == other.weights.len()
            && length(&difference(&self.weights, &other.weights)) <= noise + epsilon * length(&self.weights)
    }
}

/// The matrices and gains of the middle and the last layer. Quantization spares the gains, so they show even a slight fine-tune.
fn sampled_params(base: &Checkpoint) -> impl Iterator<Item = Param> {
    let module = base.config.module();
    let layers = module.layer_count();
    // What GGUF stores as several tensors may have several types, and what it stores as a sum has other roundings.
    let is_plain = |param: &Param| !param.kind.contains('+') && param.gguf_values == GgufValues::Same;
    let params =
        module.layout.into_iter().filter(move |param| matches!(param.role, Role::Matrix | Role::Gain) && is_plain(param));
    params.filter(move |param| param.layer.is_some_and(|layer| layer == (layers - 1) / 2 || layer == layers - 1))
}

fn last_changed(base: &Checkpoint, adapter: &Adapter) -> Result<Param> {
    linears(base).filter(|param| adapter.changes.contains_key(&param.name)).last().context("it changes no matrix")
}

pub fn write(folder: &Path, base: &Checkpoint, adapter: &Adapter) -> Result<()> {
    let param = last_changed(base, adapter)?;
    let samples = sampled_params(base).map(|param| Sample::of(base, &param).map(|sample| (param.name, sample)));
    let lineage = Lineage {
        first_weights: Sample::of(base, &param)?.weights,
        tensor: param.name,
        samples: samples.collect::<Result<_>>()?,
    };
    file::write_atomically(&folder.join(FILE), |out| Ok(serde_json::to_writer(out, &lineage)?))
}

/// An adapter from another program has no such file, and passes. One from shadelm 0.2.0 has no `samples`.
pub fn check(folder: &Path, base: &Checkpoint, adapter: &Adapter) -> Result<()> {
    let path = folder.join(FILE);
    let (json, in_file) = (Json::read_optional(&path)?, || path.display().to_string());
    let Some(expected) = json.get::<Vec<f32>>("first_weights").with_context(in_file)? else { return Ok(()) };
    let param = last_changed(base, adapter)?;
    let found = Sample::of(base, &param)?.weights;
    ensure!(expected.len() == found.len(), "{} should have {} `first_weights`", path.display(), found.len());

    let merged = Sample::of(&adapter.merge(base, Some(DType::F32)), &param)?.weights;
    let (drift, change) = (difference(&found, &expected), difference(&merged, &found));
    let (along, size) = (dot(&drift, &change), length(&change));
    let is_merged = along > 0.5 * size * size && along > CHANCE_COSINE * size * length(&drift);
    ensure!(!is_merged, "the model has it merged in already, and would get it twice; leave out `Options::adapter`");
    ensure!(
        dot(&found, &expected) >= MIN_COSINE * length(&found) * length(&expected),
        "it was trained on another model of the same shape: `{}` does not have the weights in {FILE}; {FORCE}",
        param.name
    );

    let samples: BTreeMap<String, Sample> = json.get("samples").with_context(in_file)?.unwrap_or_default();
    for param in sampled_params(base) {
        let (name, found) = (&param.name, Sample::of(base, &param)?);
        ensure!(
            samples.get(name).is_none_or(|expected| expected.matches(&found)),
            "it was trained on another fine-tune of this model: `{name}` differs from {FILE} by more than rounding; {FORCE}"
        );
    }
    Ok(())
}

fn difference(a: &[f32], b: &[f32]) -> Vec<f32> {
    a.iter().zip(b).map(|(a, b)| a - b).collect()
}

fn dot(a: &[f32], b: &[f32]) -> f32 {
    a.iter().zip(b).map(|(a, b)| a * b).sum()
}

fn length(vector: &[f32]) -> f32 {
    dot(vector, vector).sqrt()
}
