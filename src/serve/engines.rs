//! Loads several models, and several adapters of one of them, within one memory budget.

use crate::{
    Device, Engine, Model, Options,
    graph::{Footprint, Graph},
    tensor::Tensor,
    text::Tokenizer,
};
use anyhow::{Context, Result, ensure};
use bytesize::ByteSize;
use std::path::{Path, PathBuf};

/// An engine for each of `models`, and then one for the first model with each of `adapters`. Those all use the first
/// model's weights, of which the device has one copy.
///
/// The memory that the weights leave is parted equally among the engines. [`Options::context`] is a cap on each model's own.
pub fn load_engines(mut models: Vec<Model>, adapters: &[PathBuf], device: &Device, options: &Options) -> Result<Vec<Engine>> {
    if let ([model], []) = (&models[..], adapters) {
        return Ok(vec![model.load(device, options)?]);
    }
    let mut device = device.clone();
    let mut weights: u64 = models.iter().map(|model| model.graph.weight_bytes()).sum();
    let base = models.first_mut().context("a server needs a model")?;
    let budget = match &mut device {
        Device::Gpu { device, .. } => {
            *device = device.sharing_weights();
            device.adapter().memory()
        }
        Device::Cpu { .. } => Footprint::shared_budget(),
    };
    let budget = options.memory.unwrap_or(budget);
    let check = |weights: u64| {
        let [needed, allowed] = [weights, budget].map(ByteSize);
        ensure!(
            weights < budget,
            "the models are too large together: they have {needed} of weights, and the budget is {allowed}; \
             `Options::weights = q8` makes them smaller, and `Options::memory` sets the budget"
        );
        Ok(())
    };
    check(weights)?;
    if matches!(device, Device::Cpu { .. }) && !adapters.is_empty() {
        convert_now(&mut base.graph)?;
    }
    let adapted = adapters.iter().map(|folder| with_adapter(base, folder, options)).collect::<Result<Vec<_>>>()?;
    weights += adapted.iter().map(|model| model.graph.weight_bytes().saturating_sub(base.graph.weight_bytes())).sum::<u64>();
    check(weights)?;

    models.extend(adapted);
    let share = (budget - weights) / models.len() as u64;
    let load_beside = |model: &Model| {
        let context = options.context.map(|context| context.min(model.checkpoint.config.context));
        let options = Options { memory: Some(model.graph.weight_bytes() + share), context, ..options.clone() };
        model.load(&device, &options).with_context(|| format!("cannot load {} beside the other models", model.checkpoint.name))
    };
    models.iter().map(load_beside).collect()
}

/// The adapter is not folded in, as that would make new weights.
fn with_adapter(base: &Model, folder: &Path, options: &Options) -> Result<Model> {
    ensure!(base.adapter.is_none(), "a named adapter needs a base model, and the first model has an adapter already");
    let mut model = base.clone();
    model.adapter = model.checkpoint.open_adapter(Some(folder), options.tokenizer.as_deref(), options.force_adapter)?;
    model.tokenizer = Tokenizer::open(&model.checkpoint, None)?;
    model.adapter.iter().for_each(|adapter| model.graph = adapter.attach(&base.graph));
    Ok(model)
}

/// The CPU reads stored weights in place, and would convert the others once for each engine.
fn convert_now(graph: &mut Graph) -> Result<()> {
    for weight in graph.all_weights() {
        let tensor = &graph[weight];
        graph.set_weight(weight, Tensor::new(tensor.rows(), tensor.cols(), tensor.dtype(), tensor.bytes())?);
    }
    Ok(())
}
