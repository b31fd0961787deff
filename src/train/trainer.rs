//! The loop: steps, and between them validations, samples and saves.

use super::{
    card,
    dpo::{Reference, Scores},
    folder,
    group::ProcessGroup,
    job::{Job, Recipe},
    loader::DataLoader,
    metrics::{Metric, Metrics},
    plot,
    record::{Best, Record},
    sample::sample,
    setup::Setup,
    state,
    stepper::{MicroBatch, Stepper},
};
use crate::{
    data::{Example, corpus::Counts},
    device::Device,
    graph::{Outcome, Pass, Timing},
    load::{Model, Options},
    tensor::MappedFiles,
    text::TokenizerSource,
};
use anyhow::{Context, Result, ensure};
use std::{
    collections::VecDeque,
    fs,
    path::PathBuf,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

const SAVE_INTERVAL: Duration = Duration::from_secs(5 * 60);

/// What [`Trainer::run`] reports as it goes.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// A step or a validation has finished.
    Measured {
        /// The line that was written to `metrics.jsonl`.
        metric: Metric,
        /// Tokens a second over all ranks, masked tokens included.
        tok_s: f64,
    },
    /// Text from the weights so far. Only rank 0 reports it.
    Sampled {
        /// The latest step that the weights have taken.
        step: usize,
        /// The prompt's end and what follows it, with special tokens.
        text: String,
    },
    /// DPO has scored more of its pairs with the reference, which comes before any step. Only rank 0 reports it.
    Scored {
        /// Steps' worth of pairs so far.
        done: usize,
        /// Steps' worth in all.
        total: usize,
    },
    /// The latest validation is the best so far, and its weights are in [`Trainer::best_folder`]. Only rank 0 reports it.
    SavedBest(Best),
    /// A save is complete, so the folder can be run or resumed.
    Saved {
        /// The saved step. A resumed run starts with the next.
        step: usize,
    },
}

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

    /// Trains to the last step, until patience runs out, or to the end of the step in which `stop` is set on any rank, and saves.
    ///
    /// After an error the folder has its last good save, and only a new trainer can go on from that.
    pub fn run(&mut self, stop: &AtomicBool, report: impl FnMut(Event)) -> Result<()> {
        let trained = self.train(stop, report);
        self.group.all_succeed(trained)
    }

    fn train(&mut self, stop: &AtomicBool, mut report: impl FnMut(Event)) -> Result<()> {
        let Recipe { steps, val_every, .. } = self.record.recipe;
        if self.step() == steps || self.is_out_of_patience() {
            return Ok(());
        }
        if self.recipe().beta.is_some() && self.reference.is_none() {
            let Some(reference) = self.score_reference(stop, &mut report)? else { return Ok(()) };
            self.reference = Some(reference);
        }
        let mut last_save = Instant::now();
        self.clock = last_save;
        if self.step() == 0 {
            self.validate(&mut report)?;
        }
        for step in self.step() + 1..=steps {
            self.submit(step)?;
            self.log_steps(&mut report)?;

            let due = |every: usize| every > 0 && (step.is_multiple_of(every) || step == steps);
            let (validate, ending) = (due(val_every), step == steps || self.group.any(stop.load(Ordering::Relaxed))?);
            // Rank 0 saves and samples by itself, and the others wait for it within the next step.
            let sample = self.group.is_main() && due(self.job.sample_every.unwrap_or(val_every));
            let save = self.group.is_main() && self.job.save_every.map_or(last_save.elapsed() >= SAVE_INTERVAL, due);
            if !(validate || sample || save || ending) {
                continue;
            }
            self.stepper.wait()?;
            self.data.mapped.check()?;
            self.log_steps(&mut report)?;
            if validate {
                self.validate(&mut report)?;
            }
            let ending = ending || self.is_out_of_patience();
            if save || ending && self.group.is_main() {
                self.save().with_context(|| format!("cannot save step {step}; any earlier save is intact"))?;
                report(Event::Saved { step });
                last_save = Instant::now();
            }
            if sample && self.model.tokenizer.is_some() {
                let failed =
                    || format!("cannot sample after step {step}; `Job::resume` `Job::sample_every = 0` goes on without samples");
                report(Event::Sampled { step, text: self.sample().with_context(failed)? });
            }
            if ending {
                break;
            }
            self.clock = Instant::now();
        }
        Ok(())
    }

    /// Scores the pairs that the rest of the run needs with the weights that it started from. `None` if `stop` was set meanwhile.
    ///
    /// A pair is scored among those of its first step, so a resumed run gets the same bits.
    fn score_reference(&mut self, stop: &AtomicBool, report: &mut impl FnMut(Event)) -> Result<Option<[Reference; 2]>> {
        let Self { group, job, data, stepper, record, .. } = self;
        let (recipe, rank, epoch) = (&record.recipe, group.rank(), data.train.len());
        if record.step > 0 {
            stepper.reset_weights()?;
        }
        let first = if recipe.positions(recipe.steps, epoch).end <= epoch { record.step + 1 } else { 1 };
        let steps = first..recipe.steps.min(epoch.div_ceil(recipe.per_step())) + 1;
        let [mut train, mut val] = [epoch, data.val.len()].map(Reference::new);
        for (step, done) in steps.clone().zip(1..) {
            if group.any(stop.load(Ordering::Relaxed))? {
                return Ok(None);
            }
            train.add(group, stepper, &data.step_pairs(recipe, step, rank))?;
            if group.is_main() {
                report(Event::Scored { done, total: steps.len() });
            }
        }
        val.add(group, stepper, &data.validation_pairs(recipe, rank))?;
        if record.step > 0 {
            if group.is_main() {
                state::restore(&job.out, stepper, record, |_| Ok(()))?;
            }
            stepper.broadcast_state()?;
        }
        Ok(Some([train, val]))
    }

    fn submit(&mut self, step: usize) -> Result<()> {
        let Self { group, data, stepper, record: Record { recipe, .. }, .. } = self;
        let pass = Pass::Update(recipe.update(step));
        let (Some([reference, _]), Some(beta)) = (&self.reference, recipe.beta) else {
            return stepper.submit(data.step(recipe, step, group.rank()), pass);
        };
        let mut pairs = data.step_pairs(recipe, step, group.rank());
        self.scores.push_back(reference.weigh(group, stepper, beta, &mut pairs)?);
        stepper.submit_sum(pairs.into_iter().flat_map(|(_, pair)| pair), 1.0, pass)
    }

    fn log_steps(&mut self, report: &mut impl FnMut(Event)) -> Result<()> {
        let finished = self.stepper.take_finished();
        let tok_s = self.speed(&finished);
        for (Outcome { loss, grad_norm }, _) in finished {
            let (step, scores) = (self.step() + 1, self.scores.pop_front());
            let (loss, (margin, accuracy)) = (scores.map_or(loss, |scores| scores.loss), rewards(scores));
            ensure!(
                loss.is_finite() && grad_norm.is_finite(),
                "step {step} is not finite (loss {loss}, gradient norm {grad_norm}), and is in no save; try a lower `Job::lr`"
            );
            let metric = Metric::Step { step, loss, grad_norm, lr: self.recipe().update(step).lr, margin, accuracy };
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
        let Self { group, data, stepper, record: Record { recipe, step, .. }, .. } = self;
        let (step, val_loss, scores, finished) = if let (Some([_, reference]), Some(beta)) = (&self.reference, recipe.beta) {
            let scores = reference.weigh(group, stepper, beta, &mut data.validation_pairs(recipe, group.rank()))?;
            (*step, scores.loss, Some(scores), Vec::new())
        } else {
            stepper.submit(data.validation(recipe, group.rank()), Pass::Evaluate)?;
            stepper.wait()?;
            let finished = stepper.take_finished();
            (*step, finished[0].0.loss, None, finished)
        };
        ensure!(val_loss.is_finite(), "the validation loss at step {step} is not finite, and that step is in no save");
        let (val_margin, val_accuracy) = rewards(scores);
        let metric = Metric::Validation { step, val_loss, val_margin, val_accuracy };
        self.metrics.iter_mut().try_for_each(|metrics| metrics.push(metric))?;
        report(Event::Measured { metric, tok_s: self.speed(&finished) });
        self.clock = Instant::now();
        if step > 0 && self.best().is_none_or(|best| val_loss < best.val_loss) {
            let best = *self.record.best.insert(Best { step, val_loss });
            if self.group.is_main() {
                self.save_best().with_context(|| format!("cannot save step {step} as the best; any earlier save is intact"))?;
                report(Event::SavedBest(best));
            }
        }
        Ok(())
    }

    fn save_best(&mut self) -> Result<()> {
        let (best, metrics) = (self.best_folder(), self.metrics.as_ref().context("only rank 0 saves")?);
        fs::create_dir_all(&best)?;
        folder::commit(&best, |staging| {
            state::export_learner(staging, &mut self.stepper, &self.model)?;
            self.record.best.iter().try_for_each(|best| best.write(staging))?;
            card::write(staging, &best, &self.record, metrics.all())
        })
    }

    /// Tokens a second since the previous measurement.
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
        folder::commit(&self.job.out, |staging| {
            self.record.state_hash = Some(state::write(staging, &mut self.stepper)?);
            state::export(staging, self.stepper.graph(), &self.model)?;
            plot::write(staging, metrics.all())?;
            card::write(staging, &self.job.out, &self.record, metrics.all())?;
            self.record.write(staging)
        })
    }

    fn sample(&mut self) -> Result<String> {
        let corpus = if self.data.val.len() > 0 { &self.data.val } else { &self.data.train };
        sample(&self.model, &mut self.stepper, corpus, &self.record.recipe, self.record.step as u64)
    }
}

/// DPO's margin and accuracy.
fn rewards(scores: Option<Scores>) -> (Option<f32>, Option<f32>) {
    scores.map(|Scores { preference, .. }| (preference.margin, preference.accuracy)).unzip()
}
