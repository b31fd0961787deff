//! LoRA adapters: new ones, their place in a model, and merging.

mod lineage;
mod peft;
#[cfg(test)]
mod tests;
mod whole;

use super::{Checkpoint, Param, Role};
use crate::{
    format::json::Json,
    graph::{Graph, LowRank},
    tensor::{DType, Tensor},
    text::TokenizerSource,
};
use anyhow::{Result, ensure};
use std::collections::{BTreeMap, BTreeSet};

/// The highest rank of an adapter.
pub const MAX_RANK: usize = 1024;

/// Low-rank changes to one model's matrices.
#[derive(Clone, Debug)]
pub struct Adapter {
    /// A and B, by the name of the matrix that they change. B's rows are in the same order as that matrix's.
    pub changes: BTreeMap<String, LowRank>,
    /// Tensors that take the place of the model's own, by name, as with PEFT's `modules_to_save`.
    pub modules_to_save: BTreeMap<String, Tensor>,
    /// The rows of each A, and the columns of each B, unless PEFT's `rank_pattern` gives a module another.
    pub rank: usize,
    /// PEFT's `lora_alpha`. The scale is this over the rank, or over its root with `use_rslora`.
    pub alpha: f32,
    /// The factor that multiplies B·A, unless a module has its own rank or alpha.
    pub scale: f32,
    /// The tokenizer that the adapter is trained with, if that is not its model's own. It is saved with the adapter.
    pub tokenizer: Option<TokenizerSource>,
    /// The keys of `adapter_config.json` that say which modules have a change, and how it is scaled.
    settings: Json,
    /// The scales that differ from `scale`, by the name of the matrix.
    scales: BTreeMap<String, f32>,
    /// A LoRA on the embedding or the head has been merged into `modules_to_save`, so its A and B are gone.
    has_merged: bool,
}

impl Adapter {
    /// An adapter that changes nothing yet, on the modules whose names end in one of `targets`, or on every linear of the layers
    /// but the routers. Experts take no adapter.
    pub fn initial(base: &Checkpoint, rank: usize, alpha: f32, targets: &[String], seed: u64) -> Result<Self> {
        ensure!((1..=MAX_RANK).contains(&rank), "the rank is {rank}, but must be from 1 to {MAX_RANK}");
        let last_word = |param: Param| module(&param).rsplit('.').next().map(str::to_owned);
        let mut all = Vec::from_iter(linears(base).filter(|param| !param.is_router()).filter_map(last_word));
        all.sort();
        all.dedup();
        let targets = if targets.is_empty() { &all } else { targets };
        for target in targets {
            let is_known = linears(base).any(|param| is_target(&param, target));
            ensure!(is_known, "no linear layer of {} is called `{target}`; it has {}", base.name, all.join(", "));
        }
        let mut random = fastrand::Rng::with_seed(seed);
        let change = |param: Param| {
            let bound = (param.cols as f32).sqrt().recip();
            let a = Tensor::random(rank, param.cols, -bound..bound, random.u64(..));
            (param.name, LowRank { a, b: Tensor::constant(param.rows, rank, 0.0) })
        };
        let changes = linears(base).filter(|param| targets.iter().any(|target| is_target(param, target))).map(change).collect();
        let settings = serde_json::json!({"target_modules": targets}).into();
        Ok(Self { changes, ..Self::empty(rank, alpha, alpha / rank as f32, settings) })
    }

    fn empty(rank: usize, alpha: f32, scale: f32, settings: Json) -> Self {
        let (changes, modules_to_save, scales) = Default::default();
        Self { changes, modules_to_save, rank, alpha, scale, tokenizer: None, settings, scales, has_merged: false }
    }

    fn scale_of(&self, matrix: &str) -> f32 {
        self.scales.get(matrix).copied().unwrap_or(self.scale)
    }

    /// Fails unless all that the adapter changes can be trained and saved again.
    pub(crate) fn check_trainable(&self) -> Result<()> {
        ensure!(
            !self.has_merged,
            "an adapter with a LoRA on the embedding or the head cannot be trained further; merge it with `shadelm convert`, and train that model"
        );
        Ok(())
    }

    /// The model with the changes added to its matrices, in f32 and then as `dtype`.
    ///
    /// With no `dtype`, an f32 model stays so and any other becomes f16, since bf16 or blocks would round much of the change away.
    pub fn merge(&self, base: &Checkpoint, dtype: Option<DType>) -> Checkpoint {
        let mut merged = self.replace_modules(base);
        for (name, tensor) in &mut merged.tensors {
            if let Some(LowRank { a, b }) = self.changes.get(name) {
                *tensor = tensor.plus_product(b, a, self.scale_of(name));
            }
        }
        let stored = base.params().filter(|(param, _)| param.is_matrix()).map(|(_, tensor)| tensor.dtype());
        merged.convert_matrices(dtype.unwrap_or(merged_dtype(stored)));
        merged
    }

    /// The graph of its model, with each change as the LoRA of a linear op, which can be trained.
    ///
    /// Here and in [`Self::fold`], `graph` is built from the result of [`Self::replace_modules`].
    pub fn attach(&self, graph: &Graph) -> Graph {
        graph.with_low_rank(&self.changes, self.scale).with_scales(&self.scales)
    }

    /// The same model with no extra ops, if its changed matrices are floats. Blocks cannot take a change in.
    pub fn fold(&self, graph: &Graph) -> Option<Graph> {
        let (mut folded, mut taken) = (graph.clone(), BTreeMap::<&str, usize>::new());
        for (weight, named) in graph.all_weights().into_iter().zip(graph.weights()) {
            let Some(LowRank { a, b }) = self.changes.get(&named.name) else { continue };
            let (matrix, first) =
                (Some(&named.tensor).filter(|matrix| matrix.dtype().is_float())?, taken.entry(&named.name).or_default());
            let sum = matrix.plus_product(&b.slice(*first..*first + matrix.rows()), a, self.scale_of(&named.name));
            folded.set_weight(weight, sum.convert(merged_dtype([matrix.dtype()])));
            *first += matrix.rows();
        }
        Some(folded)
    }

    /// The modules that have a change, by their names within a layer.
    pub fn targets(&self) -> Vec<String> {
        let within_layer = |name: &String| Some(name.strip_suffix(".weight")?.splitn(4, '.').last()?.to_owned());
        BTreeSet::from_iter(self.changes.keys().filter_map(within_layer)).into_iter().collect()
    }

    /// Each A and B, and each whole tensor, under its name in a graph.
    pub fn tensors_mut(&mut self) -> impl Iterator<Item = (String, &mut Tensor)> {
        let factors = self.changes.iter_mut().flat_map(|(name, LowRank { a, b })| LowRank::names(name).into_iter().zip([a, b]));
        factors.chain(self.modules_to_save.iter_mut().map(|(name, tensor)| (name.clone(), tensor)))
    }
}

fn merged_dtype(stored: impl IntoIterator<Item = DType>) -> DType {
    if stored.into_iter().all(|dtype| dtype == DType::F32) { DType::F32 } else { DType::F16 }
}

/// The matrices that an adapter may change.
fn linears(base: &Checkpoint) -> impl Iterator<Item = Param> {
    base.config
        .layout()
        .into_iter()
        .filter(|param| param.role == Role::Matrix && param.kind != "output" && param.experts.is_none())
}

fn module(param: &Param) -> &str {
    param.name.trim_end_matches(".weight")
}

/// As in PEFT, a target is the last words of a module's name.
fn is_target(param: &Param, target: &str) -> bool {
    module(param).strip_suffix(target).is_some_and(|start| start.is_empty() || start.ends_with('.'))
}
