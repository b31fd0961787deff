//! A run in progress: how it starts, and what can be asked of it.

mod run;

use super::{
    dpo::{Reference, Scores},
    folder,
    group::ProcessGroup,
    job::Job,
    loader::DataLoader,
    metrics::{Metric, Metrics},
    recipe::Recipe,
    record::{Best, Record},
    setup::Setup,
    stepper::{MicroBatch, Stepper},
};
use crate::{
    data::{Example, corpus::Counts},
    device::Device,
    graph::Timing,
    load::{Model, Options},
    tensor::MappedFiles,
    text::TokenizerSource,
};
use anyhow::Result;
use std::{collections::VecDeque, path::PathBuf, time::Instant};

/// What a run trains on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct RunSummary {
    /// The size of one epoch.
    pub train: Counts,
    /// The size of all validation data. A validation may read only the start of it.
    pub val: Counts,
    /// How many `text` records are longer than a sequence, and are read in pieces.
    pub divided: usize,
    /// With records, the first example as runs of text, each with whether it is trained.
    pub example: Option<Vec<(String, bool)>>,
    /// With preference pairs, the first one's rejected example, which `example` is preferred to.
    pub rejected: Option<Vec<(String, bool)>>,
    /// The number of trainable parameters.
    pub parameters: usize,
    /// What was passed over, cut or left out of the data.
    pub notes: Vec<String>,
}

/// A run that has passed every check, with its model on a device and its folder locked.
pub struct Trainer {
    group: ProcessGroup,
    job: Job,
    model: Model,
    data: DataLoader,
    device: Device,
    stepper: Stepper,
    /// The run's description. Its `step` is the latest step to have finished.
    record: Record,
    /// The metrics file, which only rank 0 opens.
    metrics: Option<Metrics>,
    /// With DPO, the reference for the training data and for the validation data, once it has been computed.
    reference: Option<[Reference; 2]>,
    /// With DPO, the scores of the steps in flight.
    scores: VecDeque<Scores>,
    /// The start of the interval over which the next speed is measured.
    clock: Instant,
}

impl Trainer {
    /// Reads the data, and starts the run in `job.out` or goes back to its last save.
    ///
    /// With `job.new`, `model` is from [`Job::new_model`].
    /// With `job.lora` or an adapter on `model`, only the adapter is trained and saved.
    pub fn new(model: Model, device: &Device, options: &Options, job: &Job) -> Result<Self> {
        Self::distributed(&ProcessGroup::single(), model, device, options, job)
    }

    /// As [`Self::new`], called on every rank of a data-parallel run. Only rank 0 uses `job.out` and samples text.
    ///
    /// If this call or [`Self::run`] fails on one rank, it fails on all.
    pub fn distributed(group: &ProcessGroup, model: Model, device: &Device, options: &Options, job: &Job) -> Result<Self> {
        group.all_succeed(Self::start(group, model, device, options, job))
    }

    fn start(group: &ProcessGroup, model: Model, device: &Device, options: &Options, job: &Job) -> Result<Self> {
        let setup = Setup { group, job, options };
        setup.check(&model)?;
        let (model, data, mut record) = setup.load(model, device)?;
        setup.check_ranks_agree(&record)?;
        let (mut metrics, choices) = setup.open_folder(&mut record)?;
        let device = setup.pin_kernels(device, &model, &mut record)?;

        let mut stepper = Stepper::new(group, &model.graph, &device, options, data.seq, choices)?;
        record.micro_batch = stepper.micro_batch();
        MappedFiles::of(model.graph.weights().iter().map(|weight| &weight.tensor)).check()?;
        if let Some(metrics) = &mut metrics {
            setup.restore(&mut stepper, &model, &record, data.val.len() > 0)?;
            metrics.rewind(&job.out, record.step)?;
        }
        stepper.broadcast_state()?;
        let (group, job) = (group.clone(), job.clone());
        Ok(Self {
            group,
            job,
            model,
            data,
            device,
            stepper,
            record,
            metrics,
            reference: None,
            scores: VecDeque::new(),
            clock: Instant::now(),
        })
    }

    /// The device's name.
    pub fn device(&self) -> &str {
        self.stepper.learner().device()
    }

    /// The device in use. After a resume it has the saved kernel variants and tile sizes.
    pub fn runs_on(&self) -> &Device {
        &self.device
    }

    /// Whether each byte of a text is a token, for want of a tokenizer.
    pub fn reads_bytes(&self) -> bool {
        self.model.checkpoint.tokenizer == Some(TokenizerSource::Bytes)
    }

    /// The settings, with the defaults filled in.
    pub fn recipe(&self) -> &Recipe {
        &self.record.recipe
    }

    /// The fastest micro-batch that fits in memory, or the saved one after a resume.
    pub(crate) fn micro_batch(&self) -> MicroBatch {
        self.record.micro_batch
    }

    /// Steps taken, including those before a resume.
    pub fn step(&self) -> usize {
        self.record.step
    }

    /// The lowest validation loss after any step so far.
    pub fn best(&self) -> Option<Best> {
        self.record.best
    }

    /// The validation loss before the first step. Only rank 0 knows it.
    pub fn first_val_loss(&self) -> Option<f32> {
        let Metric::Validation { step: 0, val_loss, .. } = *self.metrics.as_ref()?.all().first()? else { return None };
        Some(val_loss)
    }

    /// The folder of the model or adapter that [`Self::best`] scored.
    pub fn best_folder(&self) -> PathBuf {
        self.job.out.join(folder::BEST)
    }

    /// Whether [`Job::patience`] has ended the run.
    pub fn is_out_of_patience(&self) -> bool {
        let since = |best: Best| self.step().saturating_sub(best.step).checked_div(self.recipe().val_every);
        self.best().and_then(since).zip(self.job.patience).is_some_and(|(validations, patience)| validations >= patience)
    }

    /// The tokens in one epoch, and the tokens in the validation data.
    pub fn tokens(&self) -> (usize, usize) {
        (self.data.train.tokens(), self.data.val.tokens())
    }

    /// Counts the data and the parameters. It reads the loss mask of every example, so it is slow on large data.
    pub fn summary(&self) -> Result<RunSummary> {
        let (DataLoader { train, val, divided, notes, .. }, graph) = (&self.data, self.stepper.graph());
        let runs = |example: Option<Example>| example.map(|example| example.runs(self.model.tokenizer()?)).transpose();
        let first = train.first_example();
        let (example, rejected) =
            (runs(first.map(|index| train.example(index)))?, runs(first.and_then(|index| train.rejected(index)))?);
        let parameters = graph.trained().iter().map(|&weight| graph[weight].rows() * graph[weight].cols()).sum();
        Ok(RunSummary {
            train: train.counts(),
            val: val.counts(),
            divided: *divided,
            example,
            rejected,
            parameters,
            notes: notes.clone(),
        })
    }

    /// The kernel timings since the last call, if [`Options::profile`] is set.
    pub fn take_timings(&mut self) -> Vec<Timing> {
        self.stepper.learner_mut().take_timings()
    }
}
