//! The loop: steps, and between them validations, samples and saves.

use super::Trainer;
use crate::{
    graph::{Outcome, Pass},
    train::{
        Best, Event, Metric, Recipe, card,
        dpo::{Reference, Scores},
        folder, plot,
        record::Record,
        sample::sample,
        state,
    },
};
use anyhow::{Context, Result, ensure};
use std::{
    fs,
    sync::atomic::{AtomicBool, Ordering},
    time::{Duration, Instant},
};

const SAVE_INTERVAL: Duration = Duration::from_secs(5 * 60);

impl Trainer {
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
        self.scores.push_back(reference.set_loss_weights(group, stepper, beta, &mut pairs)?);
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
            let scores = reference.set_loss_weights(group, stepper, beta, &mut data.validation_pairs(recipe, group.rank()))?;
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
