//! A model's config and its named tensors, the same for every format.

use super::{Config, HEAD, Param, mix::Mix};
use crate::{
    format::json::Json,
    graph::{Graph, Pairing},
    tensor::{DType, Tensor},
    text::{Generation, TokenizerSource},
};
use anyhow::{Result, bail, ensure};
use std::collections::{BTreeMap, BTreeSet};

/// A model as it was stored. Opening one reads no weights.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The name that [`Self::open`] was given.
    pub name: String,
    /// The format that the model was stored in, in words.
    pub format: String,
    /// The family and its sizes, which decide what `tensors` must hold.
    pub config: Config,
    /// The tensors under their names in a text-only Hugging Face model, with matrices as `[out, in]`, whatever the format.
    ///
    /// A tied head is left out. A layer's experts are three matrices, such as `mlp.experts.up_proj`, with each expert's rows in turn.
    pub tensors: BTreeMap<String, Tensor>,
    /// Its default sampling, and its start and end tokens.
    pub generation: Generation,
    /// The tokenizer that was found beside or inside the model. It has not been read yet.
    pub tokenizer: Option<TokenizerSource>,
}

impl Checkpoint {
    /// The sizes and settings, under the keys of `config.json` and `generation_config.json`.
    pub(crate) fn settings(&self) -> Result<Json> {
        Ok(self.config.to_json()?.with(Some(self.generation.to_json())))
    }

    /// Each tensor that has a place in the config's layout, in that order.
    pub(crate) fn params(&self) -> impl Iterator<Item = (Param, &Tensor)> {
        self.config.layout().into_iter().filter_map(|param| self.tensors.get(&param.name).map(|tensor| (param, tensor)))
    }

    /// Converts every matrix that multiplies or embeds tokens, as `--weights` does. A K-quant stands for llama.cpp's mix.
    pub fn convert_matrices(&mut self, dtype: DType) {
        let layout = self.config.layout();
        let mix = Mix::new(dtype, &layout);
        for param in layout.iter().filter(|param| param.is_matrix()) {
            self.tensors.entry(param.name.clone()).and_modify(|tensor| *tensor = tensor.convert(mix.dtype(param, tensor)));
        }
    }

    /// The same model, with the rows of q and k in the order that `pairing` needs.
    pub fn with_pairing(&self, pairing: Pairing) -> Result<Self> {
        let mut model = self.clone();
        if pairing == self.config.pairing {
            return Ok(model);
        }
        // Elsewhere, biases or norms on q and k would have to follow the rows.
        let family = self.config.family;
        ensure!(
            family.gguf_pairing == Pairing::Interleaved,
            "a {} model's rows cannot be reordered for another RoPE pairing",
            family.name()
        );
        model.config.pairing = pairing;
        for (param, tensor) in self.params() {
            model.tensors.insert(param.name.clone(), param.for_pairing(tensor, self.config.pairing, pairing));
        }
        Ok(model)
    }

    /// The same model, with every tensor in the order that a GGUF file keeps in memory. Weights are quantized in this order.
    pub(crate) fn in_gguf_order(&self) -> Result<Self> {
        let mut model = self.with_pairing(self.config.family.gguf_pairing)?;
        model.config.is_in_gguf_order = true;
        let layouts = self.config.layout().into_iter().zip(model.config.layout());
        for (param, _) in layouts.filter(|(before, after)| before.gguf_order != after.gguf_order) {
            model.tensors.entry(param.name).and_modify(|tensor| *tensor = param.gguf_order.apply(tensor));
        }
        Ok(model)
    }

    /// Fails unless the tensors are exactly those that the config describes.
    pub fn check(&self) -> Result<()> {
        self.check_layout(&self.config.layout())
    }

    fn check_layout(&self, layout: &[Param]) -> Result<()> {
        for Param { name, rows, cols, .. } in layout {
            let Some(tensor) = self.tensors.get(name) else {
                let reason = if name == HEAD { ", and the config does not tie the head to the embedding" } else { "" };
                bail!("{}: the tensor `{name}` is missing{reason}", self.name);
            };
            let found = (tensor.rows(), tensor.cols());
            ensure!(found == (*rows, *cols), "{}: `{name}` is {tensor:?}, but the config makes it {rows}×{cols}", self.name);
        }
        let used: BTreeSet<_> = layout.iter().map(|param| &param.name).collect();
        if let Some(name) = self.tensors.keys().find(|name| !used.contains(name)) {
            bail!("{}: the tensor `{name}` has no place in this {} model", self.name, self.config.family.name());
        }
        Ok(())
    }
}

/// The graph from tokens to the logits of the picked rows. Building it reads no matrix.
///
/// Each weight has the name of its tensor in the checkpoint. The parts of a fused tensor share its name: joined in the
/// order of [`Graph::weights`], they give it back.
pub fn build(checkpoint: &Checkpoint) -> Result<Graph> {
    let module = checkpoint.config.module();
    checkpoint.check_layout(&module.layout)?;
    let graph = module.into_graph(&checkpoint.tensors)?;
    Ok(if let Some(embedding) = &checkpoint.config.embedding { graph.pooled(embedding.pooling) } else { graph })
}
