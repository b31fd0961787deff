//! The settings of a LoRA adapter to train.

use crate::{
    load::{Model, Options},
    model::{Adapter, MAX_RANK},
};
use anyhow::{Result, ensure};

/// An adapter to train in place of the model's own weights.
#[derive(Clone, Debug, Default, clap::Args, serde::Serialize, serde::Deserialize)]
#[command(about = None, long_about = None)]
#[serde(default, rename_all = "kebab-case")]
pub struct Lora {
    /// Train a LoRA adapter of this rank, such as 16; the model stays as it is, and may be quantized
    #[arg(long = "lora", value_name = "RANK", help_heading = "Adapter")]
    pub rank: Option<usize>,
    /// The adapter's change is multiplied by ALPHA / RANK [default: twice the rank]
    #[arg(long = "lora-alpha", value_name = "ALPHA", help_heading = "Adapter")]
    pub alpha: Option<f32>,
    /// The modules to adapt, such as q_proj,v_proj [default: all-linear]
    #[arg(long = "lora-targets", value_name = "NAMES", value_delimiter = ',', num_args = 1.., help_heading = "Adapter")]
    pub targets: Vec<String>,
    /// Also train the embedding and the head whole, and save them as PEFT's modules_to_save
    #[arg(long, help_heading = "Adapter")]
    pub train_embeddings: bool,
}

impl Lora {
    /// Fails on a setting that is invalid whatever the model is.
    pub fn check(&self) -> Result<()> {
        let (rank, alpha) = (self.rank.unwrap_or(1), self.alpha.unwrap_or(1.0));
        ensure!((1..=MAX_RANK).contains(&rank), "`Lora::rank` is {rank}, but must be from 1 to {MAX_RANK}");
        ensure!(alpha.is_finite() && alpha > 0.0, "`Lora::alpha` is {alpha}, but must be finite and above 0");
        ensure!(
            self.rank.is_some() || self.alpha.is_none() && self.targets.is_empty(),
            "`Lora::alpha` and `Lora::targets` need `Lora::rank = RANK`"
        );
        Ok(())
    }

    /// Attaches the adapter to train: the one that the model already has, or else a new one if a rank is set.
    pub(crate) fn prepare(&self, model: Model, options: &Options, seed: u64) -> Result<Model> {
        self.check()?;
        let Some(mut adapter) = self.adapter(&model, seed)? else { return Ok(model) };
        if self.train_embeddings {
            adapter.save_embeddings(&model.checkpoint)?;
        }
        model.adapted(adapter, options)
    }

    fn adapter(&self, model: &Model, seed: u64) -> Result<Option<Adapter>> {
        let Some(rank) = self.rank else { return Ok(model.adapter.clone()) };
        let targets = self.targets.iter().map(|target| target.trim().to_lowercase()).filter(|target| !target.is_empty());
        let targets = if targets.clone().eq(["all-linear"]) { Vec::new() } else { targets.collect() };
        let new = Adapter::initial(&model.checkpoint, rank, self.alpha.unwrap_or(2.0 * rank as f32), &targets, seed)?;
        let Some(own) = model.adapter.clone() else { return Ok(Some(new)) };
        ensure!(
            own.rank == rank
                && self.alpha.is_none_or(|alpha| alpha == own.alpha)
                && (self.targets.is_empty() || own.changes.keys().eq(new.changes.keys())),
            "`Options::adapter` has its own rank ({}), alpha ({}) and targets; leave out `Lora::rank` and its settings to train it further",
            own.rank,
            own.alpha,
        );
        Ok(Some(own))
    }
}
