//! The ops that have weights, added to a graph by the name of their module in the checkpoint.

use super::{Checkpoint, HEAD};
use crate::{
    graph::{Graph, Value, Weight},
    tensor::Tensor,
};
use anyhow::{Context, Result};

/// A checkpoint that has passed [`Checkpoint::check`], seen from one of its modules.
pub(super) struct Weights<'a> {
    checkpoint: &'a Checkpoint,
    scope: String,
}

impl<'a> Weights<'a> {
    pub fn new(checkpoint: &'a Checkpoint) -> Self {
        Self { checkpoint, scope: String::new() }
    }

    pub fn within(&self, module: &str) -> Self {
        Self { checkpoint: self.checkpoint, scope: self.name(module, "") }
    }

    pub fn has(&self, module: &str) -> bool {
        self.checkpoint.tensors.contains_key(&self.name(module, "weight"))
    }

    pub fn weight(&self, g: &mut Graph, module: &str) -> Result<Weight> {
        let name = self.name(module, "weight");
        Ok(g.weight(&name, self.tensor(&name)?.clone()))
    }

    /// The output matrix, which is `embedding` itself if they are tied.
    pub fn head(&self, g: &mut Graph, embedding: Weight) -> Weight {
        self.add(g, HEAD).unwrap_or(embedding)
    }

    /// With a bias if the family's layout gives the module one.
    pub fn linear(&self, g: &mut Graph, module: &str, x: Value) -> Result<Value> {
        let (weight, bias) = (self.weight(g, module)?, self.add(g, &self.name(module, "bias")));
        Ok(g.linear(x, weight, bias))
    }

    /// Linears that are stored as one, with outputs of these widths.
    pub fn fused_linear<const N: usize>(&self, g: &mut Graph, module: &str, x: Value, widths: [usize; N]) -> Result<[Value; N]> {
        let (weight_name, bias_name) = (self.name(module, "weight"), self.name(module, "bias"));
        let (weights, biases) = (self.tensor(&weight_name)?, self.checkpoint.tensors.get(&bias_name));
        let (mut outputs, mut end) = ([x; N], 0);
        for (output, width) in outputs.iter_mut().zip(widths) {
            let part = end..end + width;
            end = part.end;
            let weight = g.weight(&weight_name, weights.part(part.clone()));
            let bias = biases.map(|biases| Tensor::from_f32(width, &biases.to_f32()[part])).transpose()?;
            let bias = bias.map(|bias| g.weight(&bias_name, bias));
            *output = g.linear(x, weight, bias);
        }
        Ok(outputs)
    }

    pub fn rms_norm(&self, g: &mut Graph, module: &str, x: Value) -> Result<Value> {
        let gain = self.weight(g, module)?;
        Ok(g.rms_norm(x, gain, self.checkpoint.config.norm_eps))
    }

    pub fn layer_norm(&self, g: &mut Graph, module: &str, x: Value) -> Result<Value> {
        let (gain, name) = (self.weight(g, module)?, self.name(module, "bias"));
        let bias = g.weight(&name, self.tensor(&name)?.clone());
        Ok(g.layer_norm(x, gain, bias, self.checkpoint.config.norm_eps))
    }

    fn name(&self, module: &str, ending: &str) -> String {
        format!("{}{module}.{ending}", self.scope)
    }

    fn tensor(&self, name: &str) -> Result<&Tensor> {
        self.checkpoint.tensors.get(name).with_context(|| format!("the tensor `{name}` is missing"))
    }

    fn add(&self, g: &mut Graph, name: &str) -> Option<Weight> {
        self.checkpoint.tensors.get(name).map(|tensor| g.weight(name, tensor.clone()))
    }
}
