//! The loop: steps, and between them validations, samples and saves.

use super::{
    Counts, Job, Metric, Optimizer, Recipe, Split, Stepper, Team, folder,
    loader::Data,
    metrics::Metrics,
    plot,
    record::{Identity, Record, VERSION},
    sample::sample,
    state,
};
use crate::{
    Device, Model, Options,
    gpu::Kernels,
    graph::{Outcome, Pass, Recompute, Timing},
    tensor::MappedFiles,
    text::TokenizerSource,
};
use anyhow::{Context, Result, bail, ensure};
use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

const SAVE_INTERVAL: Duration = Duration::from_secs(5 * 60);

/// What [`Trainer::run`] reports as it goes.
#[derive(Clone, Debug)]
pub enum Event {
    /// A step or a validation, with the speed of that work.
    Measured {
        /// As it stands in `metrics.jsonl`.
        metric: Metric,
        /// On all ranks together, with the tokens that the loss does not fall on.
        tok_s: f64,
    },
    /// Text from the weights so far. Only rank 0 reports it.
    Sampled {
        /// The latest step that the weights have taken.
        step: usize,
        /// The prompt's end and what follows it, with special tokens.
        text: String,
    },
    /// The folder is whole, and can be run or resumed.
    Saved {
        /// A resume goes on after this one.
        step: usize,
    },
}

/// What a run trains on.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Summary {
    /// One epoch.
    pub train: Counts,
    /// All that there is. A validation may read only its start.
    pub val: Counts,
    /// `text` records that are longer than a sequence, and are read in pieces.
    pub divided: usize,
    /// With JSON Lines, the first example as runs of text, each with whether it is trained.
    pub example: Option<Vec<(String, bool)>>,
    /// Numbers that training changes.
    pub parameters: usize,
}

/// A run that has passed every check, with its model on a device and its folder locked.
pub struct Trainer {
    team: Team,
    job: Job,
    model: Model,
    data: Data,
    /// What must not change while the run goes on: the shards, and the frozen model under an adapter.
    mapped: MappedFiles,
    device: Device,
    stepper: Stepper,
    /// Its step is the latest one to have finished.
    record: Record,
    /// Only rank 0 has it.
    metrics: Option<Metrics>,
    /// When the work that is measured next began.
    clock: Instant,
}

impl Trainer {
    /// Reads the data, and starts the run in `job.out` or goes back to its last save.
    ///
    /// With `job.new`, `model` is from [`crate::model::Checkpoint::initial`].
    /// With `job.lora` or an adapter on `model`, only the adapter is trained, and it is what the folder holds.
    pub fn new(model: Model, device: &Device, options: &Options, job: &Job) -> Result<Self> {
        Self::in_team(&Team::alone(), model, device, options, job)
    }

    /// The same on each rank of a team. They share each step, and only rank 0 uses `job.out` and samples.
    ///
    /// This and [`Self::run`] fail on every rank if they do on one.
    pub fn in_team(team: &Team, model: Model, device: &Device, options: &Options, job: &Job) -> Result<Self> {
        team.settle(Self::start(team, model, device, options, job))
    }

    fn start(team: &Team, model: Model, device: &Device, options: &Options, job: &Job) -> Result<Self> {
        job.check()?;
        ensure!(
            !job.new || model.adapter.is_none(),
            "--adapter belongs to a trained model, and --new starts from random weights"
        );
        let (out, muon) = (&job.out, job.optimizer == Optimizer::Muon);
        ensure!(
            !muon || job.lora.rank.is_none() && model.adapter.is_none(),
            "--optimizer muon updates whole matrices, and cannot train an adapter; leave it out with --lora or --adapter"
        );
        if team.leads() {
            folder::check(out, job.resume)?;
        }
        let adapter =
            options.adapter.as_ref().zip(model.adapter.as_ref()).map(|(folder, adapter)| Identity::of_adapter(folder, adapter));
        let mut model = job.lora.prepare(model, options, job.seed)?;
        if muon {
            model.graph.use_muon();
        }
        let mut hold_clock =
            |clock: Option<String>| model.tokenizer.as_mut().map_or(Ok(None), |tokenizer| tokenizer.hold_clock(clock.as_deref()));
        let clock = if team.leads() { hold_clock(Record::read(out)?.and_then(|saved| saved.clock))? } else { None };
        let clock = hold_clock(team.follow(clock)?)?;
        // A team reads the data as one rank would that took all of its batches.
        let together = Job { accumulate: job.accumulate * team.size(), ..job.clone() };
        together.check()?;
        let data = Data::read(&together, &model)?;
        // The byte tokenizer would turn the trained model's text into noise.
        if data.is_foreign {
            (model.checkpoint.tokenizer, model.tokenizer) = (None, None);
        }
        if let Some(tokenizer) = &model.tokenizer {
            tokenizer.complete(&mut model.checkpoint.generation, model.checkpoint.config.vocab);
        }
        let recipe = together.recipe(data.seq, data.train.len(), &model, options);
        let recipe = Recipe { accumulate: job.accumulate, ranks: team.size(), ..recipe };
        ensure!(recipe.warmup <= recipe.steps, "--warmup is {}, but the run has {} steps", recipe.warmup, recipe.steps);
        let config = model.checkpoint.settings()?.0;

        let mut record = Record {
            version: VERSION,
            step: 0,
            model: Identity::of_model(&model.checkpoint, job.new),
            config,
            tokenizer: Identity::of_tokenizer(&model),
            clock,
            adapter,
            data: data.train_files.clone(),
            val: data.val_files.clone(),
            recipe,
            split: Split::whole(job.batch),
            tiling: device.tiling(),
            kernels: None,
            state_hash: None,
        };
        let records = team.gather(record.clone())?;
        for (rank, other) in records.iter().enumerate().skip(1) {
            records[0].check_same(other).with_context(|| format!("from rank 0 to rank {rank}, the run is not the same"))?;
        }

        let (mut metrics, saved) = team.leads().then(|| claim(job, &record)).transpose()?.unzip();
        let mut splits = Vec::from_iter(Split::choices(job.batch));
        let mut device = device.clone();
        if let Some(saved) = team.follow(saved.flatten())? {
            (record.step, record.tiling, splits) = (saved.step, saved.tiling.or(record.tiling), vec![saved.split]);
            (record.kernels, record.state_hash) = (saved.kernels, saved.state_hash);
            device = with_saved_kernels(device, record.kernels.as_deref(), options);
        }
        let device = record.tiling.map_or_else(|| Ok(device.clone()), |tiling| device.with_tiling(tiling))?;
        // The record must name the kernels that will run, which are those that pass their check.
        let device = device.checked(&model.graph.differentiate(&model.graph.trainable(), Recompute::Cheap)?, options.math)?;
        record.kernels = device.variants().map(|variants| Kernels::Only(variants.clone()).to_string()).or(record.kernels);
        let mut stepper = Stepper::in_team(team, &model.graph, &device, options, data.seq, splits)?;
        record.split = stepper.split();
        let weights = MappedFiles::of(model.graph.weights().iter().map(|weight| &weight.tensor));
        weights.check()?;
        let mut mapped = data.mapped.clone();
        if model.adapter.is_some() {
            mapped.extend(&MappedFiles::of(model.checkpoint.tensors.values()));
        }
        if let Some(metrics) = &mut metrics {
            check_room(job, &record, state::save_size(stepper.graph(), model.checkpoint.config.vocab))?;
            match record.step {
                0 => folder::commit(out, |aside| record.write(aside))?,
                _ => state::restore(out, &mut stepper, &model, &record)?,
            }
            metrics.rewind(record.step)?;
        }
        stepper.follow_state()?;
        Ok(Self {
            team: team.clone(),
            job: job.clone(),
            model,
            data,
            mapped,
            device,
            stepper,
            record,
            metrics,
            clock: Instant::now(),
        })
    }

    /// The device, in words.
    pub fn device(&self) -> &str {
        self.stepper.learner().device()
    }

    /// The device that it was given, with the saved kernel variants and tile sizes after a resume.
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

    /// The fastest that fits, or the saved one after a resume.
    pub fn split(&self) -> Split {
        self.record.split
    }

    /// Steps taken, those before a resume too.
    pub fn step(&self) -> usize {
        self.record.step
    }

    /// The tokens in one epoch, and those that there are for validation.
    pub fn tokens(&self) -> (usize, usize) {
        (self.data.train.tokens(), self.data.val.tokens())
    }

    /// It reads through the marks of every example.
    pub fn summary(&self) -> Result<Summary> {
        let (Data { train, val, divided, .. }, graph) = (&self.data, self.stepper.graph());
        let example = train.first_example().map(|example| example.runs(self.model.tokenizer()?)).transpose()?;
        let parameters = graph.trained().iter().map(|&weight| graph[weight].rows() * graph[weight].cols()).sum();
        Ok(Summary { train: train.counts(), val: val.counts(), divided: *divided, example, parameters })
    }

    /// What profiling has gathered since the last call.
    pub fn take_timings(&mut self) -> Vec<Timing> {
        self.stepper.learner_mut().take_timings()
    }

    /// Trains to the last step, or to the end of the step in which `stop` is set on any rank, and saves.
    ///
    /// After an error the folder has its last good save, and only a new trainer can go on from that.
    pub fn run(&mut self, stop: &AtomicBool, report: impl FnMut(Event)) -> Result<()> {
        let trained = self.train(stop, report);
        self.team.settle(trained)
    }

    fn train(&mut self, stop: &AtomicBool, mut report: impl FnMut(Event)) -> Result<()> {
        let Recipe { steps, val_every, .. } = self.record.recipe;
        let mut last_save = Instant::now();
        self.clock = last_save;
        if self.step() == 0 {
            self.validate(&mut report)?;
        }
        for step in self.step() + 1..=steps {
            let recipe = &self.record.recipe;
            self.stepper.submit(self.data.step(recipe, step, self.team.rank()), Pass::Update(recipe.update(step)))?;
            self.log_steps(&mut report)?;

            let due = |every: usize| every > 0 && (step.is_multiple_of(every) || step == steps);
            let (validate, ending) = (due(val_every), step == steps || self.team.any(stop.load(Ordering::Relaxed))?);
            // Rank 0 saves and samples by itself, and the others wait for it within the next step.
            let sample = self.team.leads() && due(self.job.sample_every.unwrap_or(val_every));
            let save = self.team.leads() && (ending || self.job.save_every.map_or(last_save.elapsed() >= SAVE_INTERVAL, due));
            if !(validate || sample || save || ending) {
                continue;
            }
            self.stepper.wait()?;
            self.mapped.check()?;
            self.log_steps(&mut report)?;
            if validate {
                self.validate(&mut report)?;
            }
            if save {
                self.save().with_context(|| format!("cannot save step {step}; any earlier save is intact"))?;
                report(Event::Saved { step });
                last_save = Instant::now();
            }
            if sample && self.model.tokenizer.is_some() {
                let failed = || format!("cannot sample after step {step}; --resume --sample-every 0 goes on without samples");
                report(Event::Sampled { step, text: self.sample().with_context(failed)? });
            }
            if ending {
                break;
            }
            self.clock = Instant::now();
        }
        Ok(())
    }

    fn log_steps(&mut self, report: &mut impl FnMut(Event)) -> Result<()> {
        let finished = self.stepper.take_finished();
        let tok_s = self.speed(&finished);
        for (Outcome { loss, grad_norm }, _) in finished {
            let step = self.step() + 1;
            ensure!(
                loss.is_finite() && grad_norm.is_finite(),
                "step {step} is not finite (loss {loss}, gradient norm {grad_norm}), and is in no save; try a lower --lr"
            );
            let metric = Metric::Step { step, loss, grad_norm, lr: self.recipe().update(step).lr };
            self.metrics.iter_mut().try_for_each(|metrics| metrics.push(metric))?;
            self.record.step = step;
            report(Event::Measured { metric, tok_s });
        }
        Ok(())
    }

    fn validate(&mut self, report: &mut impl FnMut(Event)) -> Result<()> {
        if self.data.val.len() == 0 {
            return Ok(());
        }
        self.stepper.submit(self.data.validation(&self.record.recipe, self.team.rank()), Pass::Evaluate)?;
        self.stepper.wait()?;
        let finished = self.stepper.take_finished();
        let (step, val_loss) = (self.step(), finished[0].0.loss);
        ensure!(val_loss.is_finite(), "the validation loss at step {step} is not finite, and that step is in no save");
        let metric = Metric::Validation { step, val_loss };
        self.metrics.iter_mut().try_for_each(|metrics| metrics.push(metric))?;
        report(Event::Measured { metric, tok_s: self.speed(&finished) });
        Ok(())
    }

    /// Tokens a second since the last work was measured.
    fn speed(&mut self, finished: &[(Outcome, usize)]) -> f64 {
        if finished.is_empty() {
            return 0.0;
        }
        let start = std::mem::replace(&mut self.clock, Instant::now());
        finished.iter().map(|&(_, tokens)| tokens as f64).sum::<f64>() / start.elapsed().as_secs_f64()
    }

    fn save(&mut self) -> Result<()> {
        let metrics = self.metrics.as_ref().context("only rank 0 saves")?;
        metrics.sync()?;
        folder::commit(&self.job.out, |aside| {
            self.record.state_hash = Some(state::write(aside, &mut self.stepper)?);
            state::export(aside, self.stepper.graph(), &self.model)?;
            plot::write(aside, metrics.all())?;
            self.record.write(aside)
        })
    }

    fn sample(&mut self) -> Result<String> {
        let corpus = if self.data.val.len() > 0 { &self.data.val } else { &self.data.train };
        sample(&self.model, &mut self.stepper, corpus, &self.record.recipe, self.record.step as u64)
    }
}

/// Other variants would round otherwise. `--kernels` overrules the saved ones, and a GPU that lacks them keeps its own.
fn with_saved_kernels(device: Device, saved: Option<&str>, options: &Options) -> Device {
    match saved.filter(|_| options.kernels == Kernels::Auto).map(str::parse) {
        Some(Ok(Kernels::Only(variants))) => device.with_variants(&variants).unwrap_or(device),
        _ => device,
    }
}

/// Finds a full disk before the steps that it would waste. After a resume, the earlier save is on the disk already.
fn check_room(job: &Job, Record { step, recipe, .. }: &Record, size: u64) -> Result<()> {
    let Some(free) = folder::free_space(&job.out).filter(|_| *step < recipe.steps) else { return Ok(()) };
    let saves_again = job.save_every.map_or(recipe.steps > 1, |every| (1..recipe.steps).contains(&every));
    folder::check_room(&job.out, free, size, *step == 0 && saves_again)
}

/// Locks the folder for the run in `record`, and finds the record of its last save.
fn claim(Job { out, resume, .. }: &Job, record: &Record) -> Result<(Metrics, Option<Record>)> {
    let metrics = Metrics::open(out)?;
    // Another run may have come and gone while the data was read.
    folder::check(out, *resume)?;
    folder::recover(out).with_context(|| format!("cannot finish the last save in {}", out.display()))?;
    let Some(saved) = Record::read(out)?.filter(|saved| saved.step > 0) else { return Ok((metrics, None)) };
    if let Err(change) = saved.check_same(record) {
        let (name, place) = (out.display(), if saved.recipe.lora.is_some() { "--adapter" } else { "MODEL" });
        bail!(
            "cannot resume {name}: {change:#}. For a changed run, name another --out, and to train {name} further, give it as {place}"
        );
    }
    Ok((metrics, Some(saved)))
}
