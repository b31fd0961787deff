//! `shadelm train`

use super::{
    flags::{ModelFlags, announce},
    interrupt, note, profile, progress_bar, say,
};
use anyhow::Result;
use clap::error::ErrorKind;
use serde::Serialize;
use shadelm::{
    Device, Model,
    checkpoint::Checkpoint,
    graph::Recompute,
    train::{Event, Job, Metric, Recipe, Split, Trainer},
};
use std::sync::atomic::Ordering;

#[derive(clap::Args)]
pub struct Train {
    #[command(flatten)]
    flags: ModelFlags,
    #[command(flatten)]
    job: Job,
}

#[derive(Serialize)]
struct Line {
    #[serde(flatten)]
    metric: Metric,
    #[serde(skip_serializing_if = "Option::is_none")]
    tok_s: Option<f64>,
}

impl Train {
    pub fn run(self) -> Result<()> {
        if let Err(error) = self.job.check() {
            clap::Error::raw(ErrorKind::ValueValidation, format!("{error}\n")).exit();
        }
        let options = self.flags.options();
        let (model, device) = if self.job.new {
            let checkpoint = Checkpoint::initial(&self.flags.model, self.job.seed)?;
            (Model::new(checkpoint, &options)?, Device::open(&options.device, &options.kernels)?)
        } else {
            self.flags.open()?
        };
        let mut trainer = Trainer::new(model, &device, &options, &self.job)?;
        let stop = interrupt::defer();
        announce(trainer.device(), &device);
        describe(&trainer);

        let (steps, mut shown) = (trainer.recipe().steps, Ok(()));
        let bar = progress_bar(steps, "steps")?.with_position(trainer.step() as u64);
        trainer.run(stop, |event| {
            if let Event::Measured { metric: Metric::Step { step, loss, .. }, tok_s } = event {
                bar.set_message(format!("at {tok_s:.0} tok/s, loss {loss:.3}"));
                bar.set_position(step as u64);
            }
            // With nobody left to read the results, the run is saved and ends.
            if let Err(error) = bar.suspend(|| self.show(event, steps)) {
                stop.store(true, Ordering::Relaxed);
                shown = Err(error);
            }
        })?;
        drop(bar);
        profile::report(&self.flags, &trainer.take_timings())?;
        if trainer.step() < steps {
            note(format_args!("stopped after step {} of {steps}; add --resume to go on", trainer.step()));
            shown?;
            interrupt::exit();
        }
        note(format_args!("all {steps} steps are done; the model is {}", self.job.out.display()));
        shown
    }

    fn show(&self, event: Event, steps: usize) -> Result<()> {
        let digits = steps.to_string().len();
        match event {
            Event::Measured { metric, tok_s } if self.flags.json => {
                say(serde_json::to_string(&Line { metric, tok_s: matches!(metric, Metric::Step { .. }).then_some(tok_s) })?)?
            }
            Event::Measured { metric: Metric::Step { step, loss, grad_norm, lr }, tok_s } => say(format_args!(
                "step {step:>digits$}/{steps}  loss {loss:.4}  grad norm {grad_norm:.3}  lr {lr:.2e}  {tok_s:.0} tok/s"
            ))?,
            Event::Measured { metric: Metric::Validation { step, val_loss }, .. } => {
                say(format_args!("step {step:>digits$}/{steps}  validation loss {val_loss:.4}"))?
            }
            Event::Sampled { step, text } => {
                note(format_args!("sample after step {step}:\n  | {}", super::printable(&text).replace('\n', "\n  | ")));
            }
            Event::Saved { step } => note(format_args!("saved step {step} in {}", self.job.out.display())),
        }
        Ok(())
    }
}

fn describe(trainer: &Trainer) {
    let (&Recipe { steps, batch, accumulate, seq, .. }, (train, val)) = (trainer.recipe(), trainer.tokens());
    note(format_args!("data: {train} tokens to train on, {val} for validation; {steps} steps of {} × {seq}", batch * accumulate));
    announce_split(trainer.split(), batch, seq);
    if trainer.step() > 0 {
        note(format_args!("resuming after step {}", trainer.step()));
    }
}

pub fn announce_split(split: Split, batch: usize, seq: usize) {
    if split != Split::whole(batch) {
        let again = if split.recompute == Recompute::Layers { ", and each layer is computed twice" } else { "" };
        note(format_args!("to fit in memory, a pass is {} × {seq}{again}", split.batch));
    }
}
