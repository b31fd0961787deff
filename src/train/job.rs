//! What a user asks for: the settings of a training run, and their checks.

use super::{
    lora::Lora,
    recipe::{Optimizer, Schedule},
    scratch::Shape,
};
use crate::data::RecordSettings;
use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};
use std::path::PathBuf;

/// A training run. Each field is also the `shadelm train` flag of the same name.
#[derive(Clone, Debug, clap::Args, Serialize, Deserialize)]
#[serde(default, rename_all = "kebab-case")]
pub struct Job {
    /// Records (JSON, CSV, Parquet), text or token shards: a file, a folder, a quoted pattern, - or hf://datasets/owner/name
    #[arg(long, value_name = "FILE", num_args = 1.., required_unless_present = "resume")]
    pub data: Vec<PathBuf>,
    /// Data for the validation loss [default: the validation split of --data, or else a part held out of it]
    #[arg(long, value_name = "FILE")]
    pub val: Vec<PathBuf>,
    /// How rows become examples
    #[command(flatten)]
    #[serde(flatten)]
    pub records: RecordSettings,
    /// A new or empty folder, which becomes the trained model or adapter
    #[arg(long, value_name = "DIR", required = false, required_unless_present = "resume", default_value_if("resume", "true", ""), value_parser = any_path())]
    #[serde(skip)]
    pub out: PathBuf,
    /// Start from random weights; MODEL is then a shape, such as gpt2-124m, or a config.json
    #[arg(long)]
    pub new: bool,
    /// Go on from the last save in --out, with the same data and settings; `--resume DIR` alone takes them from the folder
    #[arg(long)]
    #[serde(skip)]
    pub resume: bool,
    /// With --resume, keep the saved weights, optimizer state and step, though the data now gives other tokens
    #[arg(long, requires = "resume")]
    #[serde(skip)]
    pub allow_data_change: bool,
    /// Teach the model this chat template, and add the tokens that it needs: chatml, a Jinja file, or a model that has it
    #[arg(long, value_name = "NAME|FILE")]
    pub chat_template: Option<String>,
    /// With preference pairs, how closely DPO holds the model to the one that it starts from [default: 0.1]
    #[arg(long)]
    pub beta: Option<f32>,
    /// With no rank, and no adapter on the model, every weight is trained
    #[command(flatten)]
    #[serde(flatten)]
    pub lora: Lora,
    /// The sizes of a new model
    #[command(flatten)]
    #[serde(flatten)]
    pub shape: Shape,

    /// Examples, preference pairs or windows of text in one pass; a batch that does not fit in memory is split
    #[arg(long, value_name = "B", default_value_t = Self::default().batch, help_heading = "Steps")]
    pub batch: usize,
    /// The most tokens in a sequence [default: 256, or 1024 with --new, within the model's context; with records, room for every answer]
    #[arg(long, value_name = "T", help_heading = "Steps")]
    pub seq: Option<usize>,
    /// Batches in one step
    #[arg(long, value_name = "N", default_value_t = Self::default().accumulate, help_heading = "Steps")]
    pub accumulate: usize,
    /// Steps to take, in place of --epochs
    #[arg(long, value_name = "N", conflicts_with = "epochs", help_heading = "Steps")]
    pub steps: Option<usize>,
    /// Times through the data; a fraction will do
    #[arg(long, value_name = "N", default_value_t = Self::default().epochs, help_heading = "Steps")]
    pub epochs: f32,
    /// Read the data in order, in llm.c's batches
    #[arg(long, help_heading = "Steps")]
    pub no_shuffle: bool,
    /// Sets the order of the data, and the first weights of --new and --lora
    #[arg(short, long, default_value_t = Self::default().seed, help_heading = "Steps")]
    pub seed: u64,

    /// How gradients become updates
    #[arg(long, value_enum, default_value_t, ignore_case = true, help_heading = "Optimizer")]
    pub optimizer: Optimizer,
    /// The learning rate at its peak [default: 1e-4; 5e-4 for an adapter; 6e-4 with --new, or 2e-3 with --new and muon; with DPO, 1e-6, or 5e-5 for an adapter]
    #[arg(long, help_heading = "Optimizer")]
    pub lr: Option<f32>,
    /// How the learning rate falls after the warm-up
    #[arg(long, value_enum, default_value_t, ignore_case = true, help_heading = "Optimizer")]
    pub schedule: Schedule,
    /// Steps in which the learning rate rises to its peak [default: 5% of the steps; none if it is constant]
    #[arg(long, value_name = "N", help_heading = "Optimizer")]
    pub warmup: Option<usize>,
    /// How much of the gradients' running mean a step keeps
    #[arg(long, default_value_t = Self::default().beta1, help_heading = "Optimizer")]
    pub beta1: f32,
    /// How much of the squared gradients' running mean a step keeps
    #[arg(long, default_value_t = Self::default().beta2, help_heading = "Optimizer")]
    pub beta2: f32,
    /// Weight decay for matrices and embeddings, not gains or biases
    #[arg(long, value_name = "DECAY", default_value_t = Self::default().weight_decay, help_heading = "Optimizer")]
    pub weight_decay: f32,
    /// The largest norm of all gradients together; 0 is off
    #[arg(long, value_name = "NORM", default_value_t = Self::default().clip, help_heading = "Optimizer")]
    pub clip: f32,

    /// Steps between validations; 0 is off, and holds nothing out [default: a tenth of the steps, at least 50]
    #[arg(long, value_name = "N", help_heading = "Validation, samples and saves")]
    pub val_every: Option<usize>,
    /// The most data in a validation, in steps' worth
    #[arg(long, value_name = "N", default_value_t = Self::default().val_batches, help_heading = "Validation, samples and saves")]
    pub val_batches: usize,
    /// Stop after this many validations in a row that are no better than the best
    #[arg(long, value_name = "N", help_heading = "Validation, samples and saves")]
    pub patience: Option<usize>,
    /// Steps between samples of text; 0 is off [default: as --val-every]
    #[arg(long, value_name = "N", help_heading = "Validation, samples and saves")]
    pub sample_every: Option<usize>,
    /// Steps between saves; 0 saves only at the end [default: a save every five minutes]
    #[arg(long, value_name = "N", help_heading = "Validation, samples and saves")]
    pub save_every: Option<usize>,
}

/// Unlike clap's own parser, it takes the empty path that stands for none.
fn any_path() -> impl clap::builder::TypedValueParser<Value = PathBuf> {
    clap::builder::TypedValueParser::map(clap::builder::OsStringValueParser::new(), PathBuf::from)
}

impl Default for Job {
    fn default() -> Self {
        Self {
            data: Vec::new(),
            val: Vec::new(),
            records: RecordSettings::default(),
            out: PathBuf::new(),
            new: false,
            resume: false,
            allow_data_change: false,
            chat_template: None,
            beta: None,
            lora: Lora::default(),
            shape: Shape::default(),
            batch: 4,
            seq: None,
            accumulate: 1,
            steps: None,
            epochs: 1.0,
            no_shuffle: false,
            seed: 1,
            optimizer: Optimizer::default(),
            lr: None,
            schedule: Schedule::default(),
            warmup: None,
            beta1: 0.9,
            beta2: 0.95,
            weight_decay: 0.1,
            clip: 1.0,
            val_every: None,
            val_batches: 10,
            patience: None,
            sample_every: None,
            save_every: None,
        }
    }
}

/// The limit of each count, so that the product of three fits in 64 bits.
const MAX_COUNT: usize = 1 << 20;
const MAX_STEPS: usize = u32::MAX as usize;
/// DPO's default β.
pub(super) const BETA: f32 = 0.1;

impl Job {
    /// Fails on a setting that is invalid whatever the model and the data are.
    pub fn check(&self) -> Result<()> {
        self.check_for(1)
    }

    pub(super) fn check_for(&self, ranks: usize) -> Result<()> {
        let counts = [
            ("`Job::batch`", self.batch, MAX_COUNT),
            ("`Job::seq`", self.seq.unwrap_or(1), MAX_COUNT),
            ("`Job::accumulate`", self.accumulate, MAX_COUNT / ranks),
            ("`Job::val_batches`", self.val_batches, MAX_STEPS),
            ("`Job::patience`", self.patience.unwrap_or(1), MAX_STEPS),
            ("`Job::steps`", self.steps.unwrap_or(1), MAX_STEPS),
        ];
        for (name, count, max) in counts {
            ensure!((1..=max).contains(&count), "{name} is {count}, but must be from 1 to {max}");
        }
        for (name, beta) in [("`Job::beta1`", self.beta1), ("`Job::beta2`", self.beta2)] {
            ensure!((0.0..1.0).contains(&beta), "{name} is {beta}, but must be at least 0 and below 1");
        }
        for (name, value) in
            [("`Job::lr`", self.lr.unwrap_or(0.0)), ("`Job::weight_decay`", self.weight_decay), ("`Job::clip`", self.clip)]
        {
            ensure!(value.is_finite() && value >= 0.0, "{name} is {value}, but must be finite and at least 0");
        }
        let epochs = self.epochs;
        ensure!(
            epochs > 0.0 && epochs <= MAX_COUNT as f32,
            "`Job::epochs` is {epochs}, but must be above 0 and at most {MAX_COUNT}"
        );
        ensure!(
            self.val.is_empty() || self.val_every != Some(0),
            "`Job::val_every = 0` turns validation off, so `Job::val` would go unread"
        );
        let beta = self.beta.unwrap_or(BETA);
        ensure!(beta.is_finite() && beta > 0.0, "`Job::beta` is {beta}, but must be finite and above 0");
        self.shape.check(self.new)?;
        self.lora.check()?;
        ensure!(
            !self.new || self.lora.rank.is_none(),
            "`Lora::rank` adapts a trained model, and `Job::new` starts from random weights"
        );
        ensure!(!self.data.is_empty(), "there is no `Job::data` to train on");
        ensure!(!self.out.as_os_str().is_empty(), "there is no `Job::out` folder");
        ensure!(
            self.out.is_dir() || !self.out.extension().is_some_and(|ending| ending.eq_ignore_ascii_case("gguf")),
            "`Job::out` names a folder; train into one, and then write {} with `shadelm convert`",
            self.out.display(),
        );
        Ok(())
    }

    /// The global batch size: sequences in one step, over all ranks.
    pub(super) fn per_step(&self, ranks: usize) -> usize {
        self.batch * self.accumulate * ranks
    }

    /// Tokens in a window of text.
    pub(super) fn window(&self, context: usize) -> Result<usize> {
        let seq = self.seq.unwrap_or(context.min(if self.new { 1024 } else { 256 }));
        ensure!(seq <= context, "`Job::seq` is {seq}, but the model's context is {context} tokens");
        Ok(seq)
    }
}
