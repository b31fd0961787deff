//! The recipe that a job becomes once the model and the data are known, and the learning rate of each of its steps.

use super::job::{BETA, Job};
use crate::{
    data::corpus::Corpus,
    graph::{Math, UpdateSettings},
    load::{Model, Options},
    model::Adapter,
};
use serde::{Deserialize, Serialize};
use std::{f64::consts::PI, ops::Range};

/// How gradients become updates.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Optimizer {
    /// AdamW for every weight
    #[default]
    Adamw,
    /// Muon for the hidden matrices, and AdamW for the rest; for training from scratch
    Muon,
}

/// The learning rate after the warm-up. A falling schedule would reach 0 one step after the last.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Schedule {
    /// Stays at the peak
    Constant,
    /// Falls along half a cosine wave
    #[default]
    Cosine,
    /// Falls in equal parts
    Linear,
}

/// Every setting of a [`Job`] that shapes the weights or the metrics, with the defaults filled in.
///
/// The recipe is saved with a run. A new field needs a default that leaves older runs as they were.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
#[non_exhaustive]
pub struct Recipe {
    /// Sequences in a batch. A batch that does not fit in memory runs as several micro-batches.
    pub batch: usize,
    /// The most tokens that any sequence feeds to the model.
    pub seq: usize,
    /// Batches in a step, on each rank.
    pub accumulate: usize,
    /// The number of ranks. Each rank takes `batch × accumulate` of a step's sequences.
    #[serde(default = "one")]
    pub ranks: usize,
    /// Passes over the data, or `None` if the job gave the number of steps.
    pub epochs: Option<f32>,
    /// Updates in the whole run.
    pub steps: usize,
    /// Each epoch reads the files in order.
    pub no_shuffle: bool,
    /// The seed of the data's order and of new weights.
    pub seed: u64,
    /// The optimizer of the hidden matrices. All other weights get AdamW.
    pub optimizer: Optimizer,
    /// The peak learning rate.
    pub lr: f32,
    /// How the learning rate falls after the warm-up.
    pub schedule: Schedule,
    /// Warm-up steps. The last of them has the peak learning rate.
    pub warmup: usize,
    /// The decay rate of AdamW's first moment.
    pub beta1: f32,
    /// The decay rate of AdamW's second moment.
    pub beta2: f32,
    /// Decoupled weight decay, which is multiplied by the learning rate.
    pub weight_decay: f32,
    /// The largest norm of all gradients together, or 0 for no limit.
    pub clip: f32,
    /// Steps between validations, or 0 for no validation.
    pub val_every: usize,
    /// The most data in a validation, in steps' worth.
    pub val_batches: usize,
    /// DPO's β, or `None` unless the data is preference pairs.
    pub beta: Option<f32>,
    /// The size that was asked of a tokenizer that was trained on the data.
    pub vocab: Option<usize>,
    /// The precision, from [`Options::math`].
    pub math: Math,
    /// The adapter's rank. It and the fields below are `None` unless an adapter is trained.
    pub lora: Option<usize>,
    /// LoRA's alpha as PEFT defines it: the adapter's scale is alpha / rank.
    pub lora_alpha: Option<f32>,
    /// The adapted modules, by their names within a layer.
    pub lora_targets: Option<Vec<String>>,
    /// The adapter also trains whole modules, such as the embedding.
    #[serde(default)]
    pub train_embeddings: bool,
    /// The weight type that the frozen model was converted to.
    #[serde(default, deserialize_with = "saved_weights")]
    pub weights: Option<String>,
}

fn one() -> usize {
    1
}

impl Job {
    /// Fills in the defaults for the training `data`.
    pub(super) fn recipe(&self, ranks: usize, seq: usize, data: &Corpus, model: &Model, options: &Options) -> Recipe {
        let Self { batch, accumulate, no_shuffle, seed, optimizer, schedule, beta1, beta2, weight_decay, clip, .. } = *self;
        let epochs = self.steps.is_none().then_some(self.epochs);
        let steps = self.steps.unwrap_or(sequences(self.epochs, data.len()).div_ceil(self.per_step(ranks)));
        let adapter = model.adapter.as_ref();
        let beta = data.has_pairs().then(|| self.beta.unwrap_or(BETA));
        let lr = match adapter {
            Some(_) if beta.is_some() => 5e-5,
            None if beta.is_some() => 1e-6,
            Some(_) => 5e-4,
            None if self.new && optimizer == Optimizer::Muon => 2e-3,
            None if self.new => 6e-4,
            None => 1e-4,
        };
        Recipe {
            batch,
            seq,
            accumulate,
            ranks,
            epochs,
            steps,
            no_shuffle,
            seed,
            optimizer,
            lr: self.lr.unwrap_or(lr),
            schedule,
            warmup: self.warmup.unwrap_or(if schedule == Schedule::Constant { 0 } else { steps / 20 }),
            beta1,
            beta2,
            weight_decay,
            clip,
            val_every: self.val_every.unwrap_or(steps.div_ceil(10).max(50)),
            val_batches: self.val_batches,
            beta,
            vocab: self.shape.vocab,
            math: options.math,
            lora: adapter.map(|adapter| adapter.rank),
            lora_alpha: adapter.map(|adapter| adapter.alpha),
            lora_targets: adapter.map(Adapter::targets),
            train_embeddings: adapter.is_some_and(|adapter| !adapter.modules_to_save.is_empty()),
            weights: adapter.and(options.weights).map(|dtype| dtype.to_string()),
        }
    }
}

impl Recipe {
    /// The global batch size: sequences in one step, over all ranks.
    pub fn per_step(&self) -> usize {
        self.batch * self.accumulate * self.ranks
    }

    /// The optimizer's settings for a step. Steps count from 1.
    pub(super) fn update(&self, step: usize) -> UpdateSettings {
        let factor = if step <= self.warmup {
            step as f64 / self.warmup as f64
        } else {
            let done = (step - 1 - self.warmup) as f64 / (self.steps - self.warmup) as f64;
            match self.schedule {
                Schedule::Constant => 1.0,
                Schedule::Cosine => 0.5 * (1.0 + (PI * done).cos()),
                Schedule::Linear => 1.0 - done,
            }
        };
        let Self { beta1, beta2, weight_decay, clip, .. } = *self;
        UpdateSettings { step, lr: (f64::from(self.lr) * factor) as f32, beta1, beta2, weight_decay, clip }
    }

    /// A step's indices in the run's stream of sequences. A step may span two epochs, and the run's last step may be short.
    pub(super) fn positions(&self, step: usize, epoch: usize) -> Range<usize> {
        let per_step = self.per_step();
        let end = self.epochs.map_or(usize::MAX, |epochs| sequences(epochs, epoch));
        (step - 1) * per_step..end.min(step * per_step)
    }
}

fn sequences(epochs: f32, epoch: usize) -> usize {
    ((f64::from(epochs) * epoch as f64).round() as usize).max(1)
}

/// Runs from before the K-quants were written say `q4` for Q4_0. No later run says `q4`.
fn saved_weights<'de, D: serde::Deserializer<'de>>(saved: D) -> Result<Option<String>, D::Error> {
    Ok(Option::<String>::deserialize(saved)?.map(|name| if name == "q4" { "q4_0".into() } else { name }))
}
